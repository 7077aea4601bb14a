# No GPU: predicts on any runner whether the tests would run on DirectML. Copy it to .github/workflows/.
# pytest-amdgpu is not on PyPI. Set the repository variable PYTEST_AMDGPU_URL to the address that you cloned it from.
name: AMD (predicted)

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
      - run: python -m pip install "pytest-amdgpu[torch] @ git+${{ vars.PYTEST_AMDGPU_URL }}"
      - run: python -m pytest --amd-backend=sim-directml --amd-baseline=amd-baseline.json
