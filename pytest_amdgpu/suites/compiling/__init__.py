"""Compiled code and captured graphs."""
