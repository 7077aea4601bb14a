"""Measurements of the product itself. Run each with `python -m benchmarks.NAME`."""
