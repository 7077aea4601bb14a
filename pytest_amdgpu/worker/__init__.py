"""The restartable child process in which devices are probed and suites run."""
