"""Workarounds for the calls that a device gets wrong: the rules, the routes, how they are found and how they apply."""
