"""Predicts, on a CPU, what a measured device would do."""
