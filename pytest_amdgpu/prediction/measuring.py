"""`python -m pytest_amdgpu.prediction.measuring` runs the tool that makes the DirectML profile."""

import runpy

if __name__ == "__main__":
    runpy.run_module("pytest_amdgpu.commands.measure_profile", run_name="__main__")
