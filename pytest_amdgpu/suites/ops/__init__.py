"""The ops suite: its catalogue, its cases and their verdicts."""
