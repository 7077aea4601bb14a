"""The matrix, and all that is decided from it: baseline, gate, diff, findings. It imports neither torch nor pytest."""
