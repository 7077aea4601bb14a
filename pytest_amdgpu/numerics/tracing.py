"""Lists the aten ops that some code reaches."""

from typing import Any

from pytest_amdgpu.base.torch_private import OpOverload, TorchDispatchMode


class PlainDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch._dynamo, which takes seconds


class OpRecorder(PlainDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: set[str] = set()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.add(func.name())
        return func(*args, **(kwargs or {}))
