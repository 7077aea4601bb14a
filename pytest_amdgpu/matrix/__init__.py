"""The result document. Nothing here imports torch or pytest."""
