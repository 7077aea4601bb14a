"""Bugs to plant in the simulated device, with one module for each group. `detection` counts those that are found."""
