# No GPU: predicts on any runner whether the tests would run on DirectML. Copy it to .github/workflows/.
name: AMD (predicted)

on: [pull_request]

permissions:
  contents: read

jobs:
  predict:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "pytest-amdgpu[torch]"
      - run: python -m pytest --amd-backend=sim-directml --amd-baseline=amd-baseline.json
