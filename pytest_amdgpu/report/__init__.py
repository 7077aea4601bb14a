"""Renderings of a matrix. Nothing here imports torch."""
