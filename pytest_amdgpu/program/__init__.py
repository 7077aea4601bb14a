"""Runs a program as it is, in a child that may die, and says what it met on the device."""
