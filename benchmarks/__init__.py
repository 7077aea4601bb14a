"""Measurements of the product itself. `python -m benchmarks --help` lists them."""
