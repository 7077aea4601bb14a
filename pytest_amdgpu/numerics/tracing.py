"""Lists the aten ops that some code reaches."""

import sys
from typing import Any

from pytest_amdgpu.backends.dxcore import is_stand_in
from pytest_amdgpu.base.torch_private import OpOverload, TorchDispatchMode
from pytest_amdgpu.numerics.wine import surviving_wine


class PlainDispatchMode(TorchDispatchMode):
    """The base of all our dispatch modes."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if sys.platform == "win32" and is_stand_in() and (dispatch := vars(cls).get("__torch_dispatch__")):
            cls.__torch_dispatch__ = surviving_wine(dispatch)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch._dynamo, which takes seconds


class OpRecorder(PlainDispatchMode):
    """A dispatch mode that collects the names of the ops that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[str] = set()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.add(func.name())
        return func(*args, **(kwargs or {}))
