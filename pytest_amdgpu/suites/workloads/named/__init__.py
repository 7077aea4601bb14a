"""Workloads made from the models that a user names."""
