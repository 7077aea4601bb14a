"""Measurements that the suites share."""
