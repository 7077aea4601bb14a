"""Single ops at the shapes of real models."""
