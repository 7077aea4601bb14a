import sys

from pytest_amdgpu.cli import main

sys.exit(main())
