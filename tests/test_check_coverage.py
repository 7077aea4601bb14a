"""`check` looks at every distinct call: at any step, in any thread and in any process."""

import json
import subprocess
import sys

import pytest
import torch

from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program import stopping
from pytest_amdgpu.program.distinct import DistinctCalls, signature_of

pytestmark = pytest.mark.end_to_end

MODEL = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 16), nn.LayerNorm(16)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def train(x):
    optimizer.zero_grad()
    model(x.cuda()).square().mean().backward()
    optimizer.step()
"""
EVERYWHERE = (
    MODEL
    + """
import multiprocessing, threading

def use(name):
    getattr(torch, name)(torch.rand(5, device="cuda"))

if __name__ == "__main__":
    with torch.no_grad():
        for _ in range(120):
            model(torch.randn(4, 8).cuda())
    for _ in range(40):
        for batch in torch.randn(71, 8).split(32):
            train(batch)
    for worker in (
        threading.Thread(target=use, args=["sin"]),
        multiprocessing.get_context("spawn").Process(target=use, args=["cos"]),
        multiprocessing.get_context("fork").Process(target=use, args=["tan"]),
    ):
        worker.start()
        worker.join()
    use("erf")
    nn.LazyLinear(2).cuda()(torch.ones(3).cuda())
    assert torch.utils._python_dispatch._get_current_dispatch_mode() is None
"""
)


def kinds(matrix):
    return {problem["kind"] for problem in matrix["cells"][0].get("problems", [])}


def test_a_bug_is_found_wherever_its_call_is_first_made(pytester, check, read_matrix):
    result = check("train.py", source=EVERYWHERE)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*To its end: 120 optimizer steps*", "*Training and evaluation*in 3 processes*"])
    assert read_matrix()["cells"][0]["metrics"]["ops_unchecked"] == {}

    faults = "scale=1.1@sin,cos,tan,erf,native_layer_norm_backward; scale=nan@gelu if size=7"
    result = check("train.py", faults=faults)
    forward = {f"aten::{op} (forward)" for op in ("sin", "cos", "tan", "erf", "gelu")}
    assert (result.ret, kinds(read_matrix())) == (1, {*forward, "aten::native_layer_norm_backward (backward)"})
    [script] = pytester.path.glob("amd-report/repro/*.py")
    assert "AssertionError" in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr


def test_compiled_code_is_compared_with_eager_and_runs_once(check, read_matrix):
    source = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()).cuda()
        compiled = torch.compile(model)
        compiled(torch.randn(4, 8).cuda()).sum().backward()
        print("batches", model[1].num_batches_tracked.item())
        torch.compile(nn.Dropout())(torch.ones(9).cuda())
    """
    result = check("train.py", source=source)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["batches 1", "*The same as in eager mode, in 1 comparison*", "*draws random numbers*"])
    assert check("train.py", faults="spoil@erf").ret == 1  # only the compiler's form of GELU has erf
    assert "torch.compile" in kinds(read_matrix())


def test_errors_that_are_caught_fail_if_they_keep_coming_or_end_the_work(check, read_matrix):
    source = MODEL + """
import contextlib, threading

x = torch.ones(3).cuda()
with contextlib.suppress(RuntimeError):
    x.sin()  # it only asks whether the device has the op
for _ in range(5):
    train(torch.randn(4, 8))
    with contextlib.suppress(RuntimeError):
        x.cos()
    with contextlib.suppress(RuntimeError):
        x @ torch.ones(4).cuda()  # which fails anywhere
for work in (x.tan, lambda: 1 / 0):
    threading.Thread(target=work).start()
"""  # fmt: skip
    assert check("train.py", source=source).ret == 0
    result = check("train.py", faults="raise@sin,cos,tan")
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "*works on the CPU: aten::tan(float32[[]3[]]).",
            "*It ended one of the program's threads.",
            "*At train.py:*, 5 times. The program caught it.",
            "*works on the CPU: aten::cos(*",
            "*Notes*aten::sin(*1 time*",
        ]
    )
    assert len(read_matrix()["cells"][0]["problems"]) == 2


def test_a_loss_that_is_not_finite_fails_with_its_first_nan(check):
    source = """
        import torch
        model = torch.nn.Embedding(50, 4).half().cuda()
        optimizer = torch.optim.Adam(model.parameters())  # its epsilon is zero in float16
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randint(50, (4,)).cuda()).float().square().mean().backward()
            optimizer.step()
    """
    result = check("train.py", source=source)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*FAILED: loss", "*Loss*in backward pass *first NaN*addcdiv*train.py:7*"])


@pytest.mark.parametrize(("bad_steps", "status"), [("(3, 9)", 0), ("range(3, 99)", 1)])
def test_a_grad_scaler_may_skip_some_steps_but_not_all(check, bad_steps, status):
    source = f"""{MODEL}
scaler = torch.amp.GradScaler("cuda")
for step in range(12):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = model(torch.randn(4, 8).cuda()).square().mean()
    scaler.scale(loss * (float("inf") if step in {bad_steps} else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
"""
    assert check("train.py", source=source).ret == status


def test_an_overflow_in_a_late_repeat_is_found_even_if_the_program_leaves_at_once(check):
    source = """
        import os, torch
        model = torch.nn.Linear(8, 8).half().cuda()
        torch.nn.init.constant_(model.weight, 100)
        for value in [1.0] * 6 + [1000.0]:
            model(torch.full((1, 8), value).half().cuda())
        os._exit(0)
    """
    result = check("train.py", source=source)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*FAILED: overflow", "*Linear turns finite inputs into NaN or infinity*train.py:5*"])


def test_a_model_on_the_cpu_is_not_checked_though_the_device_was_warmed_up(check):
    source = MODEL.replace(".cuda()", "") + "torch.zeros(1).cuda()\nfor _ in range(9): train(torch.randn(4, 8))"
    result = check("train.py", source=source)
    assert result.ret == 4
    result.stdout.fnmatch_lines(["*nothing was checked*ran Sequential on the CPU*"])


def test_generated_text_is_no_leak_and_its_shapes_are_bounded(check, read_matrix):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).cuda()
        text = torch.zeros(1, 1, dtype=torch.long).cuda()
        with torch.no_grad():
            for _ in range(900):
                text = torch.cat([text, model(text[:, -4:])[:, -1:].argmax(-1)], 1)
    """
    result = check("train.py", source=source)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*To its end: 900 model calls*", "*one call was checked for each class of sizes*"])
    assert 100 < read_matrix()["cells"][0]["metrics"]["ops_checked"] < 300


@pytest.mark.parametrize(
    ("loop", "status", "line"),
    [
        ("for _ in range(3): model.forward(x)", 0, "*To its end: 3 model calls*"),
        ("torch.cat([model(x) for _ in range(20)])", 0, "*Leaks*collects each step's results*"),
        ("kept = [model(x) for _ in range(20)]", 1, "*FAILED: leaks"),
        ("model = torch.jit.freeze(torch.jit.trace(model, x)); model(x); model(x)", 0, "*Reached*Evaluation*"),
    ],
)
def test_activations_and_collected_results_are_no_leak(check, loop, status, line):
    source = f"""
        import torch

        class Net(torch.nn.ModuleList):
            def forward(self, x):
                return sum([layer(x) for layer in self])

        model, x = Net(torch.nn.Linear(64, 64) for _ in range(18)).cuda().eval(), torch.randn(32, 64).cuda()
        with torch.no_grad():
            {loop}
    """
    result = check("train.py", source=source)
    assert result.ret == status
    result.stdout.fnmatch_lines([line])


def test_a_prediction_reaches_an_evaluation_that_comes_late(check):
    source = MODEL + "for _ in range(120): train(torch.ones(2, 8))\n"
    result = check(
        "train.py",
        source=f"{source}with torch.inference_mode(): model(torch.ones(2, 8).cuda())",
        backend="sim-directml",
    )
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*Blocker*inference tensor*"])


# What counts as a new call


def signature(*args, op=torch.ops.aten.add.Tensor, **kwargs):
    return signature_of(op, args, kwargs)[0]


def test_calls_differ_by_all_but_their_values_and_their_computed_numbers():
    x = torch.ones(4, 4)
    others = [x.t(), x[1:], x[:3], x.half(), x.to_sparse(), [x], 1, -1, -2, 1.0, 0.3, 0.31, True, None]
    signatures = [signature(x, x), signature(x, x, alpha=2), *(signature(x, other) for other in others)]
    assert len(set(signatures)) == len(signatures)
    assert signature(x, x) == signature(torch.zeros(4, 4), x)
    assert signature(x, 0.99**20) == signature(x, 0.99**21) != signature(x, -(0.99**21))


def test_shapes_that_keep_growing_are_bounded_but_a_new_class_of_size_is_still_new():
    calls = DistinctCalls()

    def add(size, step):
        return calls.add(signature(torch.empty(size, device="meta"), 1), step)

    assert 128 < len({add(size, step=size) for size in range(1, 5000)}) < 200
    assert add(4801, 0) is add(4803, 0) is not add(4800, 0)
    calls.renew_allowances()
    assert add(4801, 0) is not add(4803, 0)


# When a long program is stopped


def seconds_until_stopped(tmp_path, script, steps=None, phases=(m.TRAINING,), news_until=0, steps_a_second=5):
    (tmp_path / "train.py").write_text(script)
    repetition = stopping.Repetition(m.Program("train.py", (), str(tmp_path / "train.py"), steps))
    for now in range(1000):
        coverage = m.Coverage(calls=1 + now, news=min(now, news_until), phases=list(phases))
        if repetition.is_enough([m.Seen(1, True, steps=int(steps_a_second * now), coverage=coverage)], now):
            return now
    return None


@pytest.mark.parametrize(
    ("script", "facts", "seconds"),
    [
        ("loss.backward()", {}, 30),
        ("loss.backward()", {"news_until": 200}, 230),
        ("loss.backward()", {"phases": [m.EVALUATION]}, 120),
        ("loss.backward(); model.eval()", {}, 120),
        ("loss.backward(); model.eval()", {"phases": m.PHASES}, 30),
        ("loss.backward()", {"steps_a_second": 0.2}, 60),
        ("loss.backward()", {"steps": 10**6}, None),
        ("loss.backward()", {"steps": 10**6, "steps_a_second": 0}, 120),
    ],
)
def test_a_program_is_stopped_once_it_only_repeats_itself(tmp_path, script, facts, seconds):
    assert seconds_until_stopped(tmp_path, script, **facts) == seconds


def test_an_endless_program_is_stopped_and_the_verdict_says_what_was_not_reached(pytester):
    pytester.makepyfile(train=MODEL + "while True: train(torch.randn(4, 8))")
    hurried = "from pytest_amdgpu.program import stopping; stopping.PATIENCE = 1; import pytest_amdgpu.__main__ as m"
    result = pytester.run(sys.executable, "-c", f"{hurried}; exit(m.main())", "check", "--amd-backend=sim", "train.py")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*Stopped after*no new call*", "*Not reached*any evaluation that it has*"])
    assert json.loads((pytester.path / "amd-report/matrix.json").read_bytes())["cells"][0]["metrics"]["steps"] > 11
