"""Predicts, on a CPU, what a program would meet on a named ROCm card."""
