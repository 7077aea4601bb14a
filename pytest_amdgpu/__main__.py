"""Lets `python -m pytest_amdgpu` stand for the `pytest-amdgpu` command."""

import sys

from pytest_amdgpu.cli import main

sys.exit(main())
