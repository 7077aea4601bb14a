"""However pytest is run, an unlisted fault is never green, and no change is never red.

AMDGPU_GATE_DRAWS=300 runs more draws.
"""

import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest

pytestmark = pytest.mark.end_to_end

TESTS = """
import pytest, pytest_amdgpu, torch

X = torch.linspace(-1, 1, 12).reshape(3, 4)

class Calls(torch.nn.Module):
    def __init__(self, *ops):
        super().__init__()
        self.ops = ops

    def forward(self, x):
        for op in self.ops:
            x = getattr(torch, op)(x)
        return x

@pytest.fixture
def checked_afterwards(amd_device):
    yield X.to(amd_device)
    torch.testing.assert_close(X.to(amd_device).atan().cpu(), X.atan())

@pytest.mark.chosen
def test_own_assertion(amd_device):
    torch.testing.assert_close(X.to(amd_device).exp2().cpu(), X.exp2())

@pytest.mark.chosen
def test_model(amd):
    amd.assert_matches_cpu(Calls("sin", "tanh", "cos"), X)

def test_plain_function():
    pytest_amdgpu.assert_matches_cpu(Calls("erf"), X)

def test_teardown(checked_afterwards):
    assert checked_afterwards.cpu().equal(X)
"""
CONFTEST = """
import json, os, pytest

def pytest_collection_modifyitems(items):
    for item in items:  # only where it is late, so that a slow machine changes nothing
        if item.nodeid in json.loads(os.environ.get("LATE", "[]")):
            item.add_marker(pytest.mark.timeout(2))

finished = []
def pytest_runtest_logfinish(nodeid):
    finished.append(nodeid)
    if os.environ.get("STOP_AFTER") == str(len(finished)) and "PYTEST_XDIST_WORKER" not in os.environ:
        os.environ.pop("STOP_AFTER")
        raise KeyboardInterrupt
"""
OWN = {
    "test_mine.py::test_own_assertion": {"exp2"},
    "test_mine.py::test_model": {"sin", "tanh", "cos"},
    "test_mine.py::test_plain_function": {"erf"},
    "test_mine.py::test_teardown": {"atan"},
}
CELLS = {
    f"suites/test_ops.py::test_op[ops/{op}/float32/{phase}]": {op}
    for op in ("erf", "exp2", "tanh")
    for phase in ("forward", "backward")
}
USES = OWN | CELLS
WITH_CELLS = ["--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=float32", "--amd-ops=erf,exp2,tanh", "test_mine.py"]
KNOWN = "scale=1.1@tanh"
WAYS = ("-k", "-m", "--lf", "-x", "-n", "shards", "resume", "isolation", "timeout", "reruns")


@dataclass
class Draw:
    baseline: str
    effect: str
    op: str
    ways: set[str]
    options: list[str]
    selected: list[str]

    @property
    def faults(self):
        # Late and wrong, since pytest-timeout does not limit a rerun, which would wait for a true hang for ever.
        effects = ["compile=3", "scale=1.2"] if self.effect == "late" else filter(None, [self.effect])
        return "; ".join(filter(None, [*(f"{effect}@{self.op}" for effect in effects), self.known]))

    @property
    def known(self):
        return KNOWN if self.baseline == "known" else ""

    @property
    def meeting(self):
        return [test for test in self.selected if self.effect and self.op in USES[test]]

    @property
    def must_fail(self):
        if self.effect == "fall_back":  # a fault only against a baseline, and fixtures are not watched
            return bool(self.meeting) and self.baseline != "none" and self.op != "atan"
        if self.effect == "unsupported" and self.baseline == "none":  # in a suite, that is an answer
            return any(test in OWN for test in self.meeting)
        return bool(self.meeting)


def draw(seed):
    rng = random.Random(seed)
    ways = {WAYS[seed % len(WAYS)], *rng.sample(WAYS, rng.randint(0, 3))}
    effect = rng.choice(["", "", "scale=1.2", "scale=1.2", "raise", "unsupported", "fall_back", "abort", "late"])
    has_cells = "-m" not in ways and rng.random() < 0.4
    options, selected = (list(WITH_CELLS), list(USES)) if has_cells else ([], list(OWN))
    if "-m" in ways:
        options, selected = [*options, "-m", "chosen"], selected[:2]
    elif "-k" in ways:
        word = rng.choice(["model", "plain", "tanh", "teardown", "own"])
        options, selected = [*options, "-k", f"not {word}"], [test for test in selected if word not in test]
    if "--lf" in ways:
        selected = rng.sample(selected, rng.randint(1, len(selected)))
    ways |= {"timeout"} if effect == "late" else set()
    flags = {"--lf": "--lf", "-x": "-x", "-n": "-n2", "isolation": "--amd-isolate", "reruns": "--reruns=1"}
    options += [flag for way, flag in (flags | {"timeout": "--timeout=600"}).items() if way in ways]
    op = rng.choice(["exp2", "sin", "cos", "erf", "atan"])
    return Draw(rng.choice(["none", "clean", "known", "known"]), effect, op, ways, options, selected)


def run(folder, *options, faults="", **variables):
    variables = os.environ | variables | {"PYTEST_AMDGPU_SIM_FAULTS": faults, "OMP_NUM_THREADS": "1"}
    variables.pop("PYTEST_XDIST_WORKER", None)
    command = [sys.executable, "-m", "pytest", "--amd-backend=sim", "-q", "--tb=short", *options]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, errors="replace", timeout=600)
    print(*command, done.stdout, done.stderr, sep="\n")
    return done.returncode


def write_project(folder):
    (folder / "test_mine.py").write_text(TESTS)
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = chosen")
    return folder


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("recorded"))

    def recorded(name):
        options = (*WITH_CELLS, f"--amd-baseline={name}.json", "--amd-update-baseline")
        if not (folder / f"{name}.json").exists():
            assert run(folder, *options, faults=KNOWN if name == "known" else "") == 0
        return (folder / f"{name}.json").read_bytes()

    return recorded


@pytest.mark.parametrize("seed", range(int(os.environ.get("AMDGPU_GATE_DRAWS", len(WAYS)))))
def test_the_status_is_zero_unless_a_selected_test_meets_an_unlisted_fault(tmp_path, baselines, seed):
    drawn, folder = draw(seed), write_project(tmp_path)
    print(drawn)
    options = drawn.options
    if drawn.baseline != "none":
        (folder / "base.json").write_bytes(baselines(drawn.baseline))
        options = [*options, "--amd-baseline=base.json"]
    how = {"faults": drawn.faults, "LATE": json.dumps(drawn.meeting if drawn.effect == "late" else [])}

    statuses = []
    for number, shard in enumerate(["--amd-shard=1/2", "--amd-shard=2/2"] if "shards" in drawn.ways else ["-q"]):
        cache = folder / f"cache{number}"
        (cache / "v/cache").mkdir(parents=True)
        these = [*options, shard, f"--amd-report=report{number}"]
        if "resume" in drawn.ways:
            (cache / "v/cache/lastfailed").write_text(json.dumps(dict.fromkeys(drawn.selected, True)))
            run(folder, *these, "-o", f"cache_dir={cache}", **how, STOP_AFTER=str(seed % 3 + 1))
            these.append("--amd-resume")
        (cache / "v/cache/lastfailed").write_text(json.dumps(dict.fromkeys(drawn.selected, True)))
        statuses.append(run(folder, *these, "-o", f"cache_dir={cache}", **how))

    assert any(statuses) == drawn.must_fail
    assert not {3, 4}.intersection(statuses), "pytest or the plugin broke down"
    faulty = {drawn.effect and drawn.op, drawn.known and "tanh"}
    innocent = [test.removesuffix("]").rpartition("[")[2] for test, ops in USES.items() if not ops & faulty]
    for path in folder.glob("report*/matrix.json"):
        for cell in json.loads(path.read_bytes())["cells"]:
            if cell["id"] in innocent or cell["name"] in innocent:
                assert cell["status"] in ("pass", "not_run"), cell["id"]
