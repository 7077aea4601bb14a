"""Makes `torch.device(0)` mean `cuda:0`. torch asks its C++ side for the type, which names the real device.

The class can't be swapped for another, because torch's compilers compare types with it, and it refuses new attributes.
So its constructor is exchanged in place, by the same two changes that assigning `__new__` makes to a Python class.
"""

import ctypes
import gc
import sys
from typing import Any

import torch

from pytest_amdgpu.as_cuda.mapping import ACCELERATOR, BY_NAME, DISGUISE, Mapping

_NEW_SLOT = 65  # Py_tp_new, in Python's stable ABI
_WORDS_OF_A_TYPE = 48  # no Python has a shorter type object, and that slot is among them
_Constructor = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object)
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_announce_change = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))


class _WithNewInPython:
    """Its slot holds Python's own function that looks `__new__` up and calls it."""

    def __new__(cls) -> Any:
        return super().__new__(cls)


def install(mapping: Mapping) -> None:
    """Replaces the constructor of `torch.device` for as long as the mapping lasts."""
    address = _get_slot(torch.device, _NEW_SLOT)
    original = _Constructor(address)
    words = (ctypes.c_void_p * _WORDS_OF_A_TYPE).from_address(id(torch.device))
    position = list(words).index(address)
    (attributes,) = gc.get_referents(vars(torch.device))

    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("device")
        if len(args) + len(kwargs) == 1 and (given is DISGUISE or given is ACCELERATOR):
            return given
        if type(given) is int and len(args) + len(kwargs) == 1 and not mapping.is_insider(sys._getframe(1)):
            return original(cls, ("cuda", given), {}) if given else DISGUISE
        if type(given) is str and given.startswith("cuda") and not mapping.is_insider(sys._getframe(1)):
            mapping.note(BY_NAME)
        return original(cls, args, kwargs)

    def use(new: object, slot: int) -> None:
        attributes["__new__"], words[position] = new, slot
        _announce_change(torch.device)

    mapping.callback(use, attributes["__new__"], address)
    use(staticmethod(construct), _get_slot(_WithNewInPython, _NEW_SLOT))
