"""The subcommands of `pytest-amdgpu`. Each module has `add_arguments(parser)` and `run(arguments)`."""
