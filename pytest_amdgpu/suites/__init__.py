"""The curated suites. Each has a short pytest file here, and its cases in a package beside it."""
