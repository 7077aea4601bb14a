"""The `models` family: ops that models need and that OpInfo does not reach. Each module here has `entries()`.

Scripts carry the source of the functions that these modules test, so those need nothing but torch.
"""
