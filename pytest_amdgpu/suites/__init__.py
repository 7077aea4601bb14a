"""The curated suites: a short pytest file each, and their table."""
