"""Compiled code and captured graphs."""


def recipes(choices):
    return []
