"""The static site that `pytest-amdgpu report` writes from several matrices."""
