"""Tells PyTorch's own known issues from a device's failures."""
