"""Tells PyTorch's own known faults from a device's."""
