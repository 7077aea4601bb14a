"""The worker's side of the suites that run workloads."""
