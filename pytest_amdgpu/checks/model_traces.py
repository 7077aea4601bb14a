"""Runs of a model that also keep what happened on the way: its modules' outputs, and its decisions."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.decisions import Call, Decision, FollowDecisions, RecordDecisions
from pytest_amdgpu.checks.fallback import unwatched
from pytest_amdgpu.checks.model_copy import CPU, Leaves, Subject
from pytest_amdgpu.checks.modules import ROOT, after_each_module
from pytest_amdgpu.numerics.rounding import RoundingNoise

_SAMPLED_VALUES = 16384


@dataclass(frozen=True)
class DeviceTrace:
    """What a run on the device gave: the model's outputs, its modules', and its discrete choices."""

    outputs: Leaves
    modules: Leaves
    decisions: dict[Call, Decision]

    @property
    def grounds(self) -> Leaves:
        """What each decision was made from."""
        return _named_inputs({call: decision.inputs for call, decision in self.decisions.items()})


@dataclass(frozen=True)
class CpuTrace:
    """What a run on the CPU gave when it followed the device's discrete choices."""

    outputs: Leaves
    modules: Leaves
    grounds: Leaves
    flips: Counter[Call]
    """How many choices the CPU would have made otherwise."""

    @property
    def values(self) -> Leaves:
        return self.modules | self.grounds | self.outputs


@dataclass(frozen=True)
class Tracer:
    """Runs fresh copies of a model on the device and on the CPU, and keeps their intermediate values."""

    model: nn.Module
    batch: Any
    device: torch.device
    backward: bool

    def on_device(self) -> DeviceTrace:
        subject, recorder = Subject(self.model, self.batch, self.device), RecordDecisions()
        with unwatched():
            with _sampling_modules(subject.model) as samples, recorder:
                outputs = subject.run(self.backward)
            decisions = {call: decision.on_cpu() for call, decision in recorder.decisions.items()}
            return DeviceTrace(outputs, {name: sample.cpu() for name, sample in samples.items()}, decisions)

    def on_cpu(
        self, following: DeviceTrace, watched: Collection[Call] = (), dtype: torch.dtype | None = None
    ) -> CpuTrace:
        return self._follow(Subject(self.model, self.batch, CPU, dtype), following, watched)

    def with_other_rounding(self, following: DeviceTrace, watched: Collection[Call], seed: int) -> CpuTrace:
        """The CPU, rounding as another device might, and under autocast if the device is."""
        subject = Subject(self.model, self.batch, CPU)
        with ExitStack() as stack:
            if torch.is_autocast_enabled(self.device.type):
                stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype(self.device.type)))
                if any(isinstance(module, nn.LSTM) for module in self.model.modules()):
                    # Autocast hands half precision to oneDNN's LSTM even on CPUs for which it has none.
                    stack.enter_context(torch.backends.mkldnn.flags(enabled=False))
            with RoundingNoise(seed):
                return self._follow(subject, following, watched)

    def _follow(self, subject: Subject, following: DeviceTrace, watched: Collection[Call]) -> CpuTrace:
        follower = FollowDecisions(following.decisions, watched)
        with _sampling_modules(subject.model) as samples, follower:
            outputs = subject.run(self.backward)
        return CpuTrace(outputs, samples, _named_inputs(follower.inputs), follower.flips)


def _named_inputs(inputs: dict[Call, list[torch.Tensor]]) -> Leaves:
    return {
        f"input {position} of call {number} to `{function}`": tensor
        for (function, number), tensors in inputs.items()
        for position, tensor in enumerate(tensors, 1)
    }


@contextmanager
def _sampling_modules(model: nn.Module) -> Iterator[Leaves]:
    """Evenly spread values of each module's first floating-point output, in the order in which they finish."""
    samples: Leaves = {}

    def sample(name: str, call: int, output: object) -> None:
        if name == ROOT:
            return
        floats = (x for x in tensors_in(output) if x.is_floating_point() and x.layout == torch.strided)
        if (tensor := next(floats, None)) is not None and not tensor.is_nested:
            stride = (tensor.numel() // _SAMPLED_VALUES) | 1  # odd, or it could fall on one column
            which = f" in its call {call}" if call > 1 else ""
            samples[f"the output of {name}{which}"] = tensor.detach().flatten()[::stride].clone()

    with after_each_module(model, sample):
        yield samples
