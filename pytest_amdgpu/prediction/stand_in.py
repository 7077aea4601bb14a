"""A `torch_directml` for code that imports it, whose device is the simulated one."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

_NAME = "torch_directml"


def offer_torch_directml(open_device: Callable[[], object]) -> None:
    module = module_from_spec(ModuleSpec(_NAME, None))
    vars(module).update(
        device=lambda device_id=None: open_device(),
        is_available=lambda: True,
        device_count=lambda: 1,
        default_device=lambda: 0,
        device_name=lambda device_id: "Prediction for DirectML",
        has_float64_support=lambda device_id=0: True,
    )
    sys.modules.setdefault(_NAME, module)
