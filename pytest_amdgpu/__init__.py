"""Find out what PyTorch really does on an AMD GPU."""

__version__ = "0.1.0"
