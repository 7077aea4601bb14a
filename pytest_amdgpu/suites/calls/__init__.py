"""The calls suite: replays the calls that real models, or a user's program, were recorded to make."""
