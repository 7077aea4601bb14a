"""Say why a GPU does not work, and how to fix it."""
