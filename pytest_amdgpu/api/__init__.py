"""The checks that people run on their own models, in their own process. Their results are the `models` suite."""
