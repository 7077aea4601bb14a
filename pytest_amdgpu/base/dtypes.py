"""Names of dtypes, as people type them."""

from collections.abc import Sequence

from pytest_amdgpu.base.errors import unknown_name

TESTED = ("float32", "float16", "bfloat16", "float64", "int64", "bool")
KNOWN = (*TESTED, "int32", "int16", "int8", "uint8", "complex64", "complex128")
_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp64": "float64",
    "double": "float64",
    "long": "int64",
}


def dtype_name(given: object, allowed: Sequence[str] = KNOWN) -> str:
    """The plain name of a torch.dtype, or of a spelling such as `FP16` or `torch.half`."""
    name = str(given).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in allowed:
        raise unknown_name("dtype", name, allowed)
    return name


def short_name(dtype: object) -> str:
    """Spells `torch.float16` as `float16`."""
    return str(dtype).removeprefix("torch.")
