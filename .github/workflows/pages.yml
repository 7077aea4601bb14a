# Publishes the op-support matrix, and the manual beside it under manual/.
# In the repository's settings, set the source of Pages to GitHub Actions.
name: Pages

on:
  push:
    branches: [main]
    paths:
      - .github/workflows/pages.yml
      - "*.md"
      - docs/**
      - mkdocs.yml
      - pyproject.toml
      - pytest_amdgpu/**
      - site/**
      - tests/rigs/null_adapter/**
      - tools/manual.py
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages
  cancel-in-progress: false

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for two builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the rigs' packages
        run: |
          sudo apt-get update -q
          sudo apt-get install -y -q --no-install-recommends directx-headers-dev gcc libvulkan1 mesa-vulkan-drivers
      - name: Measure, and build the site
        run: python site/build.py
        env:
          PIP_NO_CACHE_DIR: "1"
      - name: Build the manual
        run: python -m pip install tox && python -m tox -e docs -- --site-dir build/site/manual
        env:
          REPOSITORY_URL: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-pages-artifact@v5
        with:
          path: build/site

  deploy:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
