# No GPU: fails a pull request that would not run on these ROCm cards. Copy it to .github/workflows/.
# pytest-amdgpu is not on PyPI. Set the repository variable PYTEST_AMDGPU_URL to the address that you cloned it from.
name: ROCm (predicted)

on: [pull_request]

permissions:
  contents: read

jobs:
  predict:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # On Linux, torch brings Triton, whose compiler builds your kernels for each card. The runner has clang.
      - run: python -m pip install "pytest-amdgpu[torch] @ git+${{ vars.PYTEST_AMDGPU_URL }}"
      # Install what your tests import here.
      - run: python -m pytest --amd-backend=sim-rocm --amd-target="RX 7900 XTX,gfx1151-windows,MI300X"
