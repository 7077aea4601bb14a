"""--amd-as-cuda, on tests that were written for CUDA."""

import pytest

CONFTEST = """
import torch
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
assert (DEVICE, torch.ones(1, device=DEVICE).is_cuda) == ("cuda", True)
"""
TESTS = """
import io, pickle, pytest, torch
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SHARED = torch.arange(3.0).cuda()
on_sim = lambda x: "sim:0" in repr(x)

@pytest.mark.parametrize("make", [
    lambda: torch.ones(2).cuda(0, non_blocking=True),
    lambda: torch.ones(2).to("cuda:0", torch.float16),
    lambda: torch.ones(2).to(device=torch.device("cuda")),
    lambda: torch.ones(2).to(0),
    lambda: torch.tensor([1.0], device="cuda"),
    lambda: torch.randint_like(torch.ones(2), 3, device=SHARED.device),
    lambda: torch.ones(2).new_zeros(2, device="cuda"),
    lambda: torch.fft.fftfreq(4, device="cuda"),
    lambda: torch.cuda.FloatTensor([1, 2]),
    lambda: torch.ones(2).type("torch.cuda.HalfTensor"),
    lambda: nn.Linear(2, 2, device="cuda").weight,
    lambda: nn.Linear(2, 2).to("cuda").weight,
    lambda: nn.DataParallel(nn.Linear(2, 2))(torch.ones(1, 2)),
    lambda: torch.ones(2, pin_memory=True).pin_memory().cuda(),
    lambda: torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
])
def test_placing(make):
    x = make()
    assert (on_sim(x), x.is_cuda, x.device) == (True, True, torch.device("cuda:0"))
    assert not x.cpu().is_cuda

def test_a_default_device():
    with torch.device("cuda"):
        assert on_sim(torch.zeros(2))

def test_a_tensor_from_the_top_of_the_file():
    assert (SHARED + 1).tolist() == [1, 2, 3]

def test_loading():
    torch.save(torch.ones(2), file := io.BytesIO())
    assert on_sim(torch.load(io.BytesIO(file.getvalue()), map_location="cuda"))

def test_autocast_and_scaling():
    model = nn.Linear(2, 2).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.amp.GradScaler(4.0)
    with torch.cuda.amp.autocast():
        assert torch.is_autocast_enabled()
        output = model(torch.ones(2).cuda())
    scaler.scale(output.float().sum()).backward()
    assert (output.dtype, model.bias.grad.tolist()) == (torch.float16, [4, 4])
    scaler.step(optimizer)

def test_seeds():
    torch.cuda.manual_seed_all(3)
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng([0], device_type="cuda"):
        torch.rand(3, device="cuda")
    assert torch.equal(first, torch.rand(3, device="cuda"))

def test_memory_streams_and_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = torch.cuda.memory_allocated()
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream := torch.cuda.Stream()):
        kept = torch.ones(1000, device="cuda")
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    assert (torch.cuda.memory_allocated() - before, start.elapsed_time(end) > 0) == (4000, True)
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.get_device_properties(0).total_memory > 0

def test_torchscript_pickle_and_the_compiler():
    def shifted(x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(3, device=x.device).to(x.dtype)
    assert pickle.loads(pickle.dumps(torch.tensor)) is torch.tensor
    for function in (torch.jit.script(shifted), torch.compile(shifted, fullgraph=True)):
        assert function(SHARED).tolist() == [1, 2, 3]

def test_on_the_cpu_alone():
    assert torch.ones(2).sum() == 2

def test_beyond_the_mapping():
    torch.ops.aten.ones([1], device=SHARED.device)

def test_a_graph():
    torch.cuda.CUDAGraph()

def test_an_extension():
    from torch.utils.cpp_extension import load_inline
    load_inline("mine", "", cuda_sources="__global__ void f() {}")
"""


@pytest.mark.end_to_end
def test_cuda_tests_run_and_become_cells(pytester, run_pytest, read_matrix):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(test_mine=TESTS)
    result = run_pytest("--amd-backend=sim", "--amd-as-cuda")
    result.assert_outcomes(passed=23, failed=3)
    result.stdout.fnmatch_lines(["*torch.cuda.is_available()*conftest.py:2, test_mine.py:4*"])
    cells = {cell["name"].partition("::")[2]: cell for cell in read_matrix()["cells"]}
    assert len(cells) == 25
    assert "test_on_the_cpu_alone" not in cells
    limit = cells["test_beyond_the_mapping"]
    assert (limit["status"], limit["detail"].partition(":")[0]) == ("not_run", "A limit of this tool")
    for name in ("test_a_graph", "test_an_extension"):
        assert [problem["code"] for problem in cells[name]["problems"]] == ["needs_cuda"]


@pytest.mark.end_to_end
@pytest.mark.parametrize("more", [("-n1",), ("--amd-isolate",)])
def test_a_fault_fails_them_in_other_processes_too(pytester, run_pytest, more):
    pytester.makeini("[pytest]\namd_as_cuda = true")
    pytester.makepyfile(
        """
        import pytest, torch

        @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
        def test_it(): assert torch.zeros(2).cuda().cos().tolist() == [1, 1]
        """
    )
    run_pytest("--amd-backend=sim", *more, faults="scale=1.01@cos").assert_outcomes(failed=1)


def test_tests_that_never_use_cuda_are_no_pass(pytester, run_pytest):
    pytester.makepyfile(
        """
        import subprocess, sys, torch
        def test_asks(): assert torch.cuda.is_available()
        def test_starts_a_program(): subprocess.run([sys.executable, "-c", "sum(range(10**7))"], check=True)
        """
    )
    result = run_pytest("--amd-backend=sim", "--amd-as-cuda")
    assert (result.ret, "no test put a tensor on `cuda`" in result.stdout.str()) == (4, True)
