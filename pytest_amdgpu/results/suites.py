"""What each suite is. Code decides by these properties, and never by a suite's name.

pytest's help reads this in every run, so it imports only the standard library.
"""

from typing import NamedTuple


class Suite(NamedTuple):
    """A suite's title, and the properties by which its cells are run and reported."""

    title: str
    explanation: str = ""
    is_users: bool = False
    """Its cells are the user's own tests and programs."""
    is_catalogue: bool = False
    """Its cells are the ops of the catalogue, each tried on families of cases."""
    is_single_op: bool = False
    """Each cell calls one op, and lists the kernels that it reaches."""
    runs_workloads: bool = False
    """Its cells run whole models, optimizers or data loaders."""
    takes_named_models: bool = False
    """It can run a model that the user names with --amd-model."""
    runs_early: bool = False
    """Under a time budget it comes straight after the ops that real models use."""
    runs_alone: bool = False
    """It is timed or needs every GPU, so nothing else may run meanwhile."""
    searches: bool = False
    """It makes new calls for as long as the budget lasts, so it runs last, and only if it is named."""
    measures_fallbacks: bool = False
    """It takes a model's step apart into phases, and lists what each runs on the CPU."""
    measures_memory: bool = False
    measures_speed: bool = False
    main_metrics: tuple[str, ...] = ()
    """Its cells are compared by the first of these that they have."""
    preloads: tuple[str, ...] = ()
    """Slow imports that a worker's restart should not repeat."""


MODELS = "models"
"""The suite in which the user's own tests and programs are recorded."""

ALL_SUITES = {
    "ops": Suite(
        "Ops",
        "Each op in each dtype, compared with the CPU.",
        is_catalogue=True,
        is_single_op=True,
        preloads=("pytest_amdgpu.suites.ops.tasks",),
    ),
    MODELS: Suite("Model tests", "A project's own tests, and the checks that they make.", is_users=True),
    "fallback": Suite(
        "CPU fallback",
        "Which models and optimizers hand work to the CPU, and what it costs.",
        runs_workloads=True,
        takes_named_models=True,
        runs_early=True,
        measures_fallbacks=True,
        main_metrics=("fallback_share",),
    ),
    "fp16": Suite(
        "Half precision",
        "Whether training and inference in reduced precision stay close to the CPU.",
        runs_workloads=True,
        takes_named_models=True,
        runs_early=True,
        main_metrics=("max_gradient_error", "output_error", "error"),
    ),
    "memory": Suite(
        "Memory",
        "Whether memory keeps growing from step to step, and how much a workload needs.",
        runs_workloads=True,
        takes_named_models=True,
        measures_memory=True,
        main_metrics=("largest_batch", "peak_bytes"),
    ),
    "throughput": Suite(
        "Throughput",
        "How many samples a second each workload gets through, and which settings help.",
        runs_workloads=True,
        takes_named_models=True,
        runs_alone=True,
        measures_speed=True,
        main_metrics=("samples_per_second",),
    ),
    "export": Suite(
        "Export and interop",
        "Whether export, compilation, checkpoints and other features of torch work.",
        runs_workloads=True,
        main_metrics=("output_error",),
    ),
    "kernels": Suite(
        "Kernels at real sizes",
        "Whether single ops are right, and not far too slow, at real models' shapes.",
        is_single_op=True,
        runs_alone=True,
    ),
    "calls": Suite(
        "Real models' calls",
        "Whether the calls that real models, or a program, were recorded to make agree with the CPU.",
        is_single_op=True,
        preloads=("pytest_amdgpu.checks.one_call",),
    ),
    "compile": Suite(
        "Compiled code", "Whether compiled blocks, Triton kernels and replayed graphs agree with the CPU."
    ),
    "multi_gpu": Suite(
        "Several cards",
        "Whether each card computes, and copies, collectives and DDP between them are right.",
        runs_alone=True,
    ),
    "search": Suite(
        "Search",
        "Whether ops are right on new calls, with sizes, layouts, values and settings drawn in combination.",
        is_single_op=True,
        searches=True,
        preloads=("pytest_amdgpu.checks.one_call",),
    ),
}
"""In the order in which they are run and shown."""

SUITES = {name: suite for name, suite in ALL_SUITES.items() if not suite.is_users}
"""The curated suites. Each is `suites/test_<name>.py`, with `recipes(choices)` and a test."""
FOR_NAMED_MODELS = tuple(name for name, suite in SUITES.items() if suite.takes_named_models)


def suite_named(name: str) -> Suite:
    """A suite's properties. One from a later release has none."""
    return ALL_SUITES.get(name) or Suite(name)


def suite_of(cell_id: str) -> Suite:
    """The properties of the suite that a cell's id belongs to."""
    return suite_named(cell_id.partition("/")[0])
