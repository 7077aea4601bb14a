# A self-hosted Windows runner with an AMD GPU. Copy it to .github/workflows/.
# pytest-amdgpu is not on PyPI. Set the repository variable PYTEST_AMDGPU_URL to the address that you cloned it from.
# The runner has to be version 2.327.1 or newer.
name: AMD (DirectML)

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  directml:
    # Code from a fork must not run on your own machine.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, windows, x64]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12" # torch-directml has no wheel for a newer one
      - run: python -m pip install "pytest-amdgpu[directml] @ git+${{ vars.PYTEST_AMDGPU_URL }}"
      - run: python -m pytest --amd-backend=directml --amd-isolate --amd-baseline=amd-baseline.json --junitxml=junit.xml
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: amd-report
          path: |
            amd-report
            junit.xml
