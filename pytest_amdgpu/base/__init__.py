"""What every other room may use. It imports nothing else of ours."""
