"""Models with their data and their training step: those that people run first on a new GPU."""
