"""A module for each workload. None has dropout, so that a device and its CPU twin compute the same thing."""
