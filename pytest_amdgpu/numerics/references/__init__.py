"""References in plain maths, for the kernels that only GPUs have and for those that save values of their own."""

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.numerics.host_call import Reference
from pytest_amdgpu.numerics.references import attention, embedding_bag, norms, products, recurrent

_BY_NAME: dict[str, Reference] = {
    **attention.REFERENCES,
    **embedding_bag.REFERENCES,
    **norms.REFERENCES,
    **products.REFERENCES,
    **recurrent.REFERENCES,
}


def reference_for(op: OpOverload) -> Reference | None:
    """Finds an op's reference, or returns None where the CPU's own kernel serves.

    The names are looked up as text, since an older torch lacks some.
    """
    if op.namespace != "aten":
        return None
    return _BY_NAME.get(op.name().removeprefix("aten::")) or _BY_NAME.get(op._opname)
