"""The curated suites, shipped as pytest_amdgpu.suites."""
