"""Several cards together."""


def recipes(choices):
    return []
