"""One cell of the ops suite, as the worker is asked for it."""

import msgspec

from pytest_amdgpu.suites.ops.depth import FAMILIES

PARTNERS = ("bool", "int64", "int32", "uint8", "float16", "float32", "float64")
"""The dtypes that the `types` family mixes in, where the device has them."""


class OpCell(msgspec.Struct, frozen=True):
    """Names an op, a dtype and a phase to test, and which of its cases to run."""

    name: str
    dtype: str
    backward: bool = False
    families: tuple[str, ...] = FAMILIES
    depth: str = "standard"
    partners: tuple[str, ...] = PARTNERS
    avoided: tuple[str, ...] = ()
    """Cases that are not to be tried, since the CPU's own kernel crashes or hangs on them."""
