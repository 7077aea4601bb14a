site_name: pytest-amdgpu
site_dir: build/manual
repo_url: !ENV REPOSITORY_URL
edit_uri: ""
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [tools/manual.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            heading_level: 3
            filters: ["!^_", "!^of$"]
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Home: index.md
  - tutorial.md
  - How-to guides:
      - how-to/check-a-program.md
      - how-to/fix-a-program.md
      - how-to/test-a-model.md
      - how-to/predict-for-rocm.md
      - how-to/predict-for-directml.md
      - how-to/gate-a-repository.md
      - how-to/measure-a-gpu.md
      - how-to/read-findings.md
      - how-to/record-calls.md
      - how-to/search-for-bugs.md
      - how-to/publish-a-site.md
      - how-to/contribute-a-matrix.md
      - how-to/diagnose.md
      - how-to/set-up-rocm.md
      - how-to/set-up-directml.md
      - how-to/set-up-opencl.md
      - how-to/set-up-vulkan.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/checks.md
      - reference/backends.md
      - reference/cuda-mapping.md
      - reference/baseline.md
      - reference/matrix.md
      - reference/ops-suite.md
      - reference/workload-suites.md
      - reference/kernels-suite.md
      - reference/compile-suite.md
      - reference/multi-gpu-suite.md
      - reference/doctor.md
      - reference/known-issues.md
      - reference/bugs-found.md
  - Explanation:
      - explanation/tolerances.md
      - explanation/per-op-check.md
      - explanation/crashes.md
      - measurements.md
      - explanation/architecture.md
      - explanation/glossary.md
  - Project:
      - changelog.md
      - contributing.md
