"""The search suite: makes new calls from each op's constraints, and shrinks those that fail."""
