"""Where other people's adapters find the error that `Backend.describe` raises."""

from pytest_amdgpu.base.errors import SetupError

__all__ = ["SetupError"]
