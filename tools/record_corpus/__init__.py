"""Records the corpus of the calls suite from real architectures, on tensors that have shapes and no data."""
