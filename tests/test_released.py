"""Programs written against release ac363af keep working, and its files open whole. It made all of samples/ac363af."""

import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import pytest_amdgpu
from pytest_amdgpu import cli
from pytest_amdgpu.backends import registry
from pytest_amdgpu.results import baseline, storage
from pytest_amdgpu.results.gate import Gate

CLONE = Path(__file__).parents[1]
SAVED = CLONE / "tests/samples/ac363af"
RELEASED = json.loads((SAVED / "names.json").read_bytes())
NODE = "test_ops.py::test_op[ops/add/float32/forward]"
OTHER_NODES = [
    "test_fallback.py::test_fallback[fallback/optim.Adam/float32/optimizer]",
    "test_fp16.py::test_fp16[fp16/mnist.autocast/float16/training]",
    "test_memory.py::test_memory[memory/mnist/float32/training]",
    "test_throughput.py::test_throughput[throughput/resnet18/float32/inference]",
    "test_export.py::test_export[export/mnist.onnx/float32/inference]",
]


def python(*args, cwd, faults=""):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables["PYTEST_AMDGPU_SIM_FAULTS"] = faults
    return subprocess.run([sys.executable, *args], cwd=cwd, env=variables, capture_output=True, text=True)


def signature_as_released(function, released):
    """Without annotations, and without any later parameter that an old call can't notice."""
    old_names = re.findall(r"(?:\(|, )\**(\w+)", released)
    kept = [
        parameter.replace(annotation=parameter.empty)
        for index, parameter in enumerate(inspect.signature(function).parameters.values())
        if parameter.name in old_names
        or parameter.default is parameter.empty
        or (parameter.kind is not parameter.KEYWORD_ONLY and index < len(old_names))
    ]
    return str(inspect.Signature(kept))


def has_attribute(path):
    """A field with no default is only an annotation of its class."""
    module, _, dotted = path.partition(":")
    owner_name, _, name = dotted.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_name}")
    return hasattr(owner, name) or any(name in inspect.get_annotations(base) for base in getattr(owner, "__mro__", ()))


@pytest.mark.parametrize(("path", "signature"), RELEASED["names"].items(), ids=list(RELEASED["names"]))
def test_a_name_is_there_with_its_signature(path, signature):
    assert has_attribute(path)
    if signature:
        assert signature_as_released(pkgutil.resolve_name(path), signature) == signature


def test_all_is_kept():
    paths = (re.fullmatch(r"pytest_amdgpu:(\w+)", path) for path in RELEASED["names"])
    assert {path[1] for path in paths if path} <= set(pytest_amdgpu.__all__)


def test_the_released_error_is_the_one_that_is_raised():
    with pytest.raises(pytest_amdgpu.SetupError):
        storage.read_matrix(SAVED / "absent.json")


def test_a_backend_of_another_package_is_found_and_needs_only_two_methods(pytester):
    pytester.makepyfile(
        other_backend="""
        from pytest_amdgpu.backends.protocol import Backend, DeviceInfo

        class Other(Backend):
            def describe(self):
                return [DeviceInfo(0, "Other card", vendor="AMD")]

            def open(self, index):
                raise NotImplementedError
        """
    )
    record = pytester.mkdir("other-1.dist-info")
    (record / "METADATA").write_text("Name: other\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[pytest_amdgpu.backends]\nother = other_backend:Other\n")
    pytester.syspathinsert()
    assert [device.is_amd for device in registry.create("other").describe()] == [True]


def test_fixtures_and_markers(pytester, pytestconfig):
    markers = {line.partition(":")[0] for line in pytestconfig.getini("markers")}
    assert {name + arguments for name, arguments in RELEASED["markers"].items()} <= markers
    listed = {line.partition(" ")[0] for line in pytester.runpytest_inprocess("--fixtures").outlines}
    assert set(RELEASED["fixtures"]) <= listed


def test_each_option_is_a_flag_and_an_ini_key(pytester):
    values, switches = RELEASED["options"], RELEASED["switches"]
    flags = [f"--amd-{name.replace('_', '-')}" for name in switches]
    flags += [f"--amd-{name.replace('_', '-')}=1" for name in values]
    pytester.makeini("\n".join(["[pytest]", *(f"amd_{name} = 1" for name in values + switches)]))
    config = pytester.parseconfig(*flags)
    for name in values + switches:
        assert config.getoption(f"amd_{name}"), name
        assert config.getini(f"amd_{name}"), name


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items(), ids=list(RELEASED["commands"]))
def test_a_command_has_its_flags(capsys, command, flags):
    assert cli.main([command, "--help"]) == 0
    assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize(
    ("in_clone", "command"),
    [
        (True, ["pytest", "suites/test_ops.py"]),
        (True, ["pytest", *(f"suites/{node}" for node in (NODE, *OTHER_NODES))]),
        (False, ["pytest", "--pyargs", f"pytest_amdgpu.suites.{NODE.replace('.py', '')}"]),
        (False, ["pytest_amdgpu", "run", "--amd-suite=ops"]),
    ],
    ids=["file", "node ids", "pyargs", "run"],
)
def test_node_ids(tmp_path, in_clone, command):
    options = ["--collect-only", "-q", "-p", "no:cacheprovider", "--amd-backend=sim", f"--amd-report={tmp_path}"]
    done = python("-m", *command, *options, cwd=CLONE if in_clone else tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    if in_clone:
        assert f"suites/{NODE}" in done.stdout.splitlines()
    else:
        assert NODE.partition(".py")[2] in done.stdout


def assert_survives(saved, now, where=""):
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert key in now, f"{where}/{key}"
            assert_survives(value, now[key], f"{where}/{key}")
    elif isinstance(saved, list):
        for index, pair in enumerate(zip(saved, now, strict=True)):
            assert_survives(*pair, f"{where}/{index}")
    else:
        assert now == saved, where


SIM_CODES = {"abs": "fatal_dtype", "cos": "unsupported", "exp": "wrong_shape", "neg": "wrong_values"}


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("sim-matrix.json", {**SIM_CODES, "sqrt": "process_died", "tan": "raised"}),
        ("sim-directml-matrix.json", {"abs": "fatal_dtype", "cdist": "predicted", "flip": "predicted"}),
    ],
)
def test_a_matrix_opens_whole(tmp_path, name, codes):
    matrix = storage.read_matrix(SAVED / name)
    assert_survives(json.loads((SAVED / name).read_bytes()), json.loads(storage.encode(matrix)))
    assert {cell.name: problem.code for cell in matrix.cells for problem in cell.problems} == codes
    assert cli.main(["report", str(SAVED / name), "--out", str(tmp_path / "site")]) == 0


def test_a_baseline_opens_whole_and_gates():
    read = baseline.read_baseline(SAVED / "baseline.json")
    assert_survives(json.loads((SAVED / "baseline.json").read_bytes()), json.loads(baseline.encode(read)))
    gate = Gate("baseline.json", read.cells)
    cells = {cell.name: cell for cell in storage.read_matrix(SAVED / "sim-matrix.json").cells}
    assert all(map(gate.tolerates, cells.values()))
    assert gate.regression(replace(cells["abs"], status="mismatch"))
    assert gate.regression(replace(cells["neg"], status="crash"))
    assert gate.regression(replace(cells["sin"], fallback_ops=["aten::cos", "aten::sin"]))


def test_a_doctors_report_opens_whole(capsys):
    assert cli.main(["doctor", "--from", str(SAVED / "doctor.json"), "--json"]) == 1
    saved, now = json.loads((SAVED / "doctor.json").read_bytes()), json.loads(capsys.readouterr().out)
    assert_survives(saved["facts"], now["facts"])
    assert {finding["id"] for finding in saved["findings"]} <= {finding["id"] for finding in now["findings"]}


def saved_script(matrix, op):
    [script] = [cell.script for cell in storage.read_matrix(SAVED / matrix).cells if cell.name == op]
    return script


def test_a_script_for_sim_fails_with_its_fault_and_passes_without(tmp_path):
    (tmp_path / "saved.py").write_text(saved_script("sim-matrix.json", "neg"))
    assert "AssertionError: at [14, 14]" in python("saved.py", cwd=tmp_path, faults="scale=1.5@neg").stderr
    assert "OK: the fault did not show." in python("saved.py", cwd=tmp_path).stdout


def test_a_script_for_sim_directml_fails_there_and_passes_on_the_cpu(tmp_path, capsys):
    """After the changelog's upgrade step."""
    script = saved_script("sim-directml-matrix.json", "cdist")
    script = script.replace("pytest_amdgpu.backends.imitation import Imitation", "pytest_amdgpu import open_amd")
    script = script.replace("Imitation().open(0)", device := 'open_amd("sim-directml").device')
    (tmp_path / "saved.py").write_text(script)
    done = python("saved.py", cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(r"PredictedFault: .*cdist", done.stderr)
    exec(script.replace(device, 'torch.device("cpu")'), {})
    assert "OK: the fault did not show." in capsys.readouterr().out
