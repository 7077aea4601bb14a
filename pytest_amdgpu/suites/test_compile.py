"""torch.compile, plain Triton kernels and captured graphs, against eager mode and the CPU."""

from collections.abc import Iterator

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.document import FAILING, Phase
from pytest_amdgpu.suites.compiling import blocks, chains
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe

_FLOATS = ("float32", "float16", "bfloat16")
_FORWARD: tuple[Phase, ...] = ("forward",)
_BOTH: tuple[Phase, ...] = ("forward", "backward")
_SEEDS_AT_FULL_DEPTH = 3


class Compile(Task, frozen=True):
    group: str
    name: str
    dtype: str
    backward: bool
    depth: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.compiling import plans

        if self.group == "triton":
            return plans.plan_triton(context, self.name, self.dtype)
        if self.group == "graph":
            return plans.plan_graph(context, self.name, self.dtype, self.backward)
        if self.group == "block":
            programs = [blocks.BLOCKS[self.name]]
        else:
            seeds = range(_SEEDS_AT_FULL_DEPTH if self.depth == "full" else 1)
            programs = [chains.chain(int(self.name), seed) for seed in seeds]
        return plans.plan_compiled(context, programs, self.dtype, self.backward, self.depth)


def recipes(choices: Choices) -> Iterator[Recipe]:
    rows = [
        *(("block", name, _FLOATS, _BOTH) for name in blocks.TRAINED),
        *(("block", name, _FLOATS, _FORWARD) for name in blocks.INFERRED),
        *(("block", name, ("int64",), _FORWARD) for name in blocks.INTEGER),
        *(("chain", str(number), _FLOATS, _BOTH) for number in range(chains.CHAINS)),
        *(("triton", name, _FLOATS, _FORWARD) for name in blocks.TRITON),
        *(("graph", name, _FLOATS, _BOTH if name == "mlp" else _FORWARD) for name in blocks.GRAPHS),
    ]
    for group, name, dtypes, phases in rows:
        for dtype in dtypes:
            for phase in phases:
                task = Compile(group, name, dtype, phase == "backward", choices.depth)
                yield Recipe(f"{group}.{name}", dtype, phase, task)


def test_compile(cell: PlannedCell) -> None:
    measured = cell.measure()
    # Graphs keep pools of memory, and a capture that fails can leave its stream unusable.
    if measured.name.startswith("graph.") and (measured.status in FAILING or "compiler" in measured.metrics):
        cell.device().supervisor.worker.discard()
    cell.report(measured)
