"""The suites other than `ops`. `cells` and `throughput_report` are the parent's side; the rest run in the worker."""
