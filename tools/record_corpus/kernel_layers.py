"""Marks the calls that the kernels suite runs and times at their full size.

They are the most used call of each kind, and the layers of named_layers.json. Those have documented cell ids, and
sizes at which libraries have failed, so they are recorded into every corpus.
"""

from collections import Counter
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from pytest_amdgpu.checks.recorder import Recorder, RecordingMode
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.suites.calls.corpus import MODEL_DTYPE, CorpusCall, LayerMark
from pytest_amdgpu.suites.kernels.calls import function_of
from pytest_amdgpu.suites.kernels.layers import Layer, shape_of
from pytest_amdgpu.suites.kernels.shapes import AnyShape, Operand
from tools.record_corpus.selection import likeness

NAMED_LAYERS = Path(__file__).with_name("named_layers.json")
_MOST_USED = {"linear": 2, "conv2d": 4, "conv1d": 1, "conv3d": 1, "scaled_dot_product_attention": 2, "bmm": 1}
"""How many layers each op gets, besides the named ones."""


def named_layers() -> dict[str, Layer]:
    """By `model.layer`."""
    models = msgspec.json.decode(NAMED_LAYERS.read_bytes(), type=dict[str, dict[str, Layer]])
    return {f"{model}.{name}": layer for model, rows in models.items() for name, layer in rows.items()}


def with_layers(corpus: list[CorpusCall], users: dict[Call, list[str]]) -> list[CorpusCall]:
    """The corpus with its marks, and with the named layers that it lacked at its end."""
    entries = {entry.call: entry for entry in corpus}
    named = named_layers()
    for position, (name, layer) in enumerate(named.items()):
        call = call_of(layer.shape)
        if shape_of(call) != layer.shape or (call in entries and entries[call].layer):
            raise ValueError(f"The layer {name} is another's twin, or can't be read back from its call, {call}.")
        mark = LayerMark(name, position, layer.trained, layer.quick, layer.reported)
        entries[call] = CorpusCall(call, (name.partition(".")[0], *users.get(call, ())), mark)
    wanted, taken = Counter(_MOST_USED), [_at_any_batch(layer.shape) for layer in named.values()]
    for entry in sorted(corpus, key=lambda entry: -len(entry.models)):
        shape = shape_of(entry.call)
        if shape and wanted[shape.op] and _at_any_batch(shape) not in taken and _is_faithful(shape, entry.call):
            sizes = "_".join("x".join(map(str, operand.shape)) for operand in shape.operands()[:2])
            mark = LayerMark(f"{entry.models[0].partition('/')[2]}.{sizes}", len(taken))
            entries[entry.call] = replace(entry, layer=mark)
            wanted[shape.op] -= 1
            taken.append(_at_any_batch(shape))
    return list(entries.values())


def _at_any_batch(shape: AnyShape) -> AnyShape:
    return replace(shape, **{next(iter(shape.FREE)): 0})


def _is_faithful(shape: AnyShape, call: Call) -> bool:
    """A shape can't express every call: it has no dilation and no mask, for example."""
    made = call_of(shape)
    return made.specs == call.specs and likeness(replace(made, kwargs=())) == likeness(replace(call, kwargs=()))


def call_of(shape: AnyShape) -> Call:
    """The call that the kernels suite makes for a layer."""
    calls: list[Call] = []
    recorder, operands = Recorder(calls.append), list(map(_on_meta, shape.operands()))
    with recorder.watching_whole_ops(), RecordingMode(recorder):
        function_of(shape)(*operands)
    return calls[-1]


def _on_meta(operand: Operand) -> torch.Tensor:
    dtype = torch.int64 if operand.below else getattr(torch, MODEL_DTYPE)
    order = operand.order or tuple(range(len(operand.shape)))
    return torch.empty_permuted(operand.shape, order, dtype=dtype, device="meta")
