"""The call, the one judge of its results, the references that it is judged against, and its script."""
