"""Measures the DirectML profile on the real plugin. It needs fork, so it runs on WSL2 or on the null adapter."""
