"""The suites. pytest's help reads this in every run, so it imports nothing."""

SUITES: dict[str, tuple[str, ...]] = {
    "ops": ("pytest_amdgpu.suites.ops.tasks",),
    "fallback": (),
    "fp16": (),
    "memory": (),
    "throughput": (),
    "export": (),
    "kernels": (),
    "compile": (),
    "multi_gpu": (),
}
"""Each is `test_<name>.py`, with `recipes(choices)` and a test. Beside it are the slow imports that a worker's restart
should not repeat."""
FOR_NAMED_MODELS = ("fallback", "fp16", "memory", "throughput")
