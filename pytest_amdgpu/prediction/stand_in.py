"""What code finds when it looks for DirectML's surroundings: a `torch_directml`, and an older torch."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

_NAME = "torch_directml"


class _OlderTorchForTrainer:
    """transformers chooses fused AdamW by default from torch 2.8 on, which it never meets beside DirectML."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "transformers.training_args":
            vars(importlib.import_module("transformers.pytorch_utils"))["is_torch_greater_or_equal_than_2_8"] = False


def offer_torch_directml(open_device: Callable[[], object]) -> None:
    """Makes `import torch_directml` give a stand-in whose device is the simulated one."""
    module = module_from_spec(ModuleSpec(_NAME, None))
    vars(module).update(
        device=lambda device_id=None: open_device(),
        is_available=lambda: True,
        device_count=lambda: 1,
        default_device=lambda: 0,
        device_name=lambda device_id: "Prediction for DirectML",
        has_float64_support=lambda device_id=0: True,
    )
    if sys.modules.setdefault(_NAME, module) is module:
        sys.meta_path.insert(0, _OlderTorchForTrainer())
