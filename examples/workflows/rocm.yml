# Self-hosted Linux runners with identical AMD GPUs, in two shards. Copy it to .github/workflows/.
# pytest-amdgpu is not on PyPI. Set the repository variable PYTEST_AMDGPU_URL to the address that you cloned it from.
# The runner has to be version 2.327.1 or newer.
name: AMD (ROCm)

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  rocm:
    # Code from a fork must not run on your own machine.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 30
    container:
      image: rocm/pytorch:latest
      options: --device /dev/kfd --device /dev/dri --group-add video --shm-size 8g
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v5
      - run: python -m pip install "pytest-amdgpu @ git+${{ vars.PYTEST_AMDGPU_URL }}" # it leaves the image's torch alone
      - run: python -m pytest --amd-backend=rocm --amd-baseline=amd-baseline.json --amd-shard=${{ matrix.shard }}/2
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: amd-report/matrix.json

  merge:
    needs: rocm
    if: ${{ !cancelled() && needs.rocm.result != 'skipped' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install "pytest-amdgpu @ git+${{ vars.PYTEST_AMDGPU_URL }}"
      - run: pytest-amdgpu merge shard-*/matrix.json --out matrix.json
      - uses: actions/upload-artifact@v6
        with:
          name: matrix
          path: matrix.json
