"""Where saved scripts find the adapter of `sim-directml`."""

from pytest_amdgpu.backends.registry import PREDICTING, adapter_class

Imitation = adapter_class(PREDICTING)
