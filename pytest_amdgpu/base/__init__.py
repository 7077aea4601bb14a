"""What every other package may use. It imports nothing else of ours."""
