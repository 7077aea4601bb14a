"""The calls that real models make at their real sizes, as `tools/record_corpus` recorded them. It imports no torch."""

import gzip
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.numerics.call import Argument, Call, Constant, Items, TensorSpec
from pytest_amdgpu.numerics.recording import RecordedCall

PATH = Path(__file__).with_name("corpus.json.gz")
MODEL_DTYPE = "bfloat16"
"""The models ran in this dtype, so a float32 tensor in the corpus is one that a model keeps in float32."""
MODEL_DTYPES = ("float32", "float16", "bfloat16")
"""Those that `in_dtype` is asked for."""


class LayerMark(msgspec.Struct, frozen=True, omit_defaults=True):
    """Makes a call one of the kernels suite's layers too."""

    name: str
    """`model.layer`, as in its cells' ids."""
    position: int
    """Its place in that suite's order."""
    trained: bool = False
    """Its backward pass is tried at the standard depth too."""
    quick: bool = False
    reported: bool = False
    """Libraries have failed at such sizes, so a slow device spends longer on its forward pass before it shrinks."""


class CorpusCall(RecordedCall, frozen=True, omit_defaults=True):
    """A call of the corpus."""

    layer: LayerMark | None = None


class _Corpus(msgspec.Struct):
    calls: list[CorpusCall]


@cache
def corpus() -> list[CorpusCall]:
    """Every call with the models that make it. Those that most models make, or nearly make, come first."""
    return msgspec.json.decode(gzip.decompress(PATH.read_bytes()), type=_Corpus).calls


def in_dtype(call: Call, dtype: str) -> Call:
    """A call of the corpus, as its model makes it when it runs in `dtype`."""

    def cast_spec(spec: TensorSpec) -> TensorSpec:
        return replace(spec, dtype=dtype) if spec.dtype == MODEL_DTYPE else spec

    def cast(argument: Argument) -> Argument:
        if isinstance(argument, Items):
            return Items(tuple(map(cast, argument.items)))
        if isinstance(argument, TensorSpec):
            return cast_spec(argument)
        return Constant(dtype) if argument == Constant(MODEL_DTYPE) else argument

    backward = call.backward
    if backward and backward.upstream:
        backward = replace(backward, upstream=cast_spec(backward.upstream))
    kwargs = tuple((name, cast(value)) for name, value in call.kwargs)
    return replace(call, args=tuple(map(cast, call.args)), kwargs=kwargs, backward=backward)
