"""Single ops at the shapes of real models."""


def recipes(choices):
    return []
