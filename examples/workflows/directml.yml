# A self-hosted Windows runner with an AMD GPU. Copy it to .github/workflows/.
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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # torch-directml has no wheel for a newer one
      - run: python -m pip install "pytest-amdgpu[directml]"
      - run: python -m pytest --amd-backend=directml --amd-isolate --amd-baseline=amd-baseline.json --junitxml=junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: amd-report
          path: |
            amd-report
            junit.xml
