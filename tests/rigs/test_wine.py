"""Windows Python, with the real torch-directml and DirectML.dll, under Wine."""

import shutil
from pathlib import Path

DIRECTML = ("--amd-backend=directml", "--amd-any-vendor")
OPS = ("--amd-suite=ops", "--amd-dtypes=float32")


def problems(cell):
    return {(problem["kind"], problem["status"]): problem["cause"] for problem in cell["problems"]}


def test_general_cases_find_directmls_reported_faults(windows):
    ops = "--amd-ops=mul,cat,nn.functional.linear,lgamma,polar"
    code, _ = windows.pytest(*DIRECTML, *OPS, ops, "-k", "forward")
    cells = {name.partition("/")[0]: cell for name, cell in windows.cells().items()}
    assert code == 1
    assert any(
        problem["cause"] == "Wrong dtype" and problem["family"] == "types" for problem in cells["mul"]["problems"]
    )
    assert ("empty", "error") in problems(cells["cat"])
    assert "version_counter" in problems(cells["nn.functional.linear"])["inference_mode", "error"]
    assert cells["lgamma"]["fallback_ops"] == ["aten::lgamma.out"]
    assert "exit code 3 (abort): Invalid or unsupported data type ComplexFloat" in cells["polar"]["detail"]

    code, output = windows.python(f"{windows.name}/report/repro/ops-mul-float32-forward.py")
    assert code == 1
    assert "AssertionError" in output


def test_chinese_windows_gets_the_real_message_and_its_report(windows):
    args = (*DIRECTML, *OPS, "--amd-ops=cat", "--amd-cases=shapes", "-k", "forward")
    code, _ = windows.pytest(*args, report="测试 报告", WINE_RIG_LOCALE="zh_CN")
    assert code == 1
    causes = " ".join(problems(windows.cells("测试 报告")["cat/float32/forward"]).values())
    assert "参数" in causes
    assert "codec" not in causes
    assert (windows.path / "测试 报告/matrix.html").exists()


def test_exit_codes_and_the_fixture(windows):
    (windows.path / "test_mine.py").write_text(
        "import torch\ndef test_it(dml_device):\n    x = torch.eye(3).to(dml_device)\n"
        "    assert (x @ x).cpu().sum() == 3"
    )
    code, output = windows.pytest("--amd-backend=directml", windows.name)
    assert code == 4
    assert "(NVIDIA)" in output
    radeon = "VideoPciVendorID=0x1002,VideoPciDeviceID=0x73bf"
    code, output = windows.pytest("--amd-backend=directml", windows.name, WINE_D3D_CONFIG=radeon)
    assert code == 0
    assert "Not AMD hardware" in output


def test_an_access_violation_and_a_hang_cost_their_own_cells(windows):
    (windows.path / "broken.py").write_text(
        "import dataclasses, faulthandler, traceback, torch\n"
        "from pytest_amdgpu.suites.ops.entries import entries\n"
        "def on_device(fault, op):\n"
        "    def call(x):\n"
        "        if any(at.name == 'run' and 'verdict' in at.filename for at in traceback.extract_stack()): fault()\n"
        "        return op(x)\n"
        "    return call\n"
        "for name, fault in (('cos', faulthandler._read_null), ('sin', lambda: sum(range(1 << 62)))):\n"
        "    entries()[name] = dataclasses.replace(entries()[name], function=on_device(fault, getattr(torch, name)))\n"
    )
    args = ("--amd-backend=broken:cpu", *OPS, "--amd-ops=cos,sin,tan", "--amd-depth=quick", "--amd-timeout=2")
    windows.pytest(*args, "-k", "forward")
    cells = windows.cells()
    assert [cell["status"] for cell in cells.values()] == ["crash", "timeout", "pass"]
    assert "0xC0000005 (STATUS_ACCESS_VIOLATION)" in cells["cos/float32/forward"]["detail"]


def test_the_workload_suites_give_a_whole_report(windows):
    windows.pytest(
        *DIRECTML, "--amd-suite=all", "--amd-depth=quick", "--amd-dtypes=fp32,fp16", "--amd-ops=mnist,matmul"
    )
    cells = windows.cells()
    assert cells["fp16/matmul/float16/inference"]["status"] == "pass"
    assert cells["fp16/mnist.autocast/float16/training"]["status"] == "unsupported"
    assert cells["memory/matmul/float32/inference"]["metrics"]["fixed shapes"]["bytes"]["device"] is None
    assert cells["throughput/matmul/float32/inference"]["metrics"]["samples_per_second"] > 0


def test_the_profiles_wrong_values_are_still_wrong(windows):
    shutil.copy(Path(__file__).parents[2] / "tools/measure_profile/wrong_values.py", windows.path)
    (windows.path / "signatures.py").write_text(
        "import torch, torch_directml\n"
        "from wrong_values import WRONG_VALUES\n"
        "for rule, code in WRONG_VALUES:\n"
        "    runs = [{'torch': torch, 'device': device} for device in ('cpu', torch_directml.device())]\n"
        "    for names in runs: torch.manual_seed(0); exec(code, names)\n"
        "    right, found = (names['result'].cpu() for names in runs)\n"
        "    assert right.shape != found.shape or not torch.allclose(right, found, equal_nan=True), rule\n"
    )
    assert windows.python(f"{windows.name}/signatures.py")[0] == 0


def test_isolation_works_and_a_report_that_is_open_elsewhere_stays_whole(windows):
    (windows.path / "report").mkdir()
    old = {"matrix.json": '{"format_version":1,"complete":', "matrix.html": "<footer>Made by pytest-amdgpu"}
    for name, text in old.items():
        (windows.path / "report" / name).write_text(text)
    (windows.path / "conftest.py").write_text(
        "import pathlib\nheld = open(pathlib.Path(__file__).parent / 'report/matrix.json')"
    )
    (windows.path / "test_mine.py").write_text(
        "import torch\ndef test_abort(dml_device): torch.ones(1).bfloat16().to(dml_device)\ndef test_after(amd): pass"
    )
    code, output = windows.pytest(*DIRECTML, "--amd-isolate", windows.name)
    assert (code, "1 failed, 1 passed" in output) == (4, True)
    assert "unsupported data type BFloat16" in output
    assert "close any program that has the report open" in output
    assert {name: (windows.path / "report" / name).read_text() for name in old} == old


def test_a_cuda_program_and_its_spawned_loader_run_as_they_are(windows):
    (windows.path / "train.py").write_text(
        "import sys, torch\n"
        "assert torch.cuda.is_available()\n"
        "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 100\n"
        "    def __getitem__(self, index): return torch.ones(3)\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv[1:])\n"
        "    model = torch.nn.Linear(3, 3, bias=False).cuda()\n"
        "    for rows in torch.utils.data.DataLoader(Rows(), 3, num_workers=1):\n"
        "        torch.nn.functional.softplus(model(rows.cuda()) * 0 + 1, 3, 0.2)\n"
    )
    options = (*DIRECTML, "--steps=3", f"--amd-report={windows.name}/report")
    code, output = windows.python("-m", "pytest_amdgpu", "check", *options, f"{windows.name}/train.py", "a b")
    assert (code, "['a b']" in output, "Stopped after 3 model calls" in output) == (1, True, True)
    assert [problem["kind"] for cell in windows.cells().values() for problem in cell["problems"]] == [
        "aten::softplus (forward)"
    ]


def test_what_fails_in_backward_is_named_and_fix_and_exec_get_round_it(windows):
    (windows.path / "train.py").write_text(
        "import torch\n"
        "x = torch.linspace(-1, 1, 12).reshape(3, 4).to('cuda' if torch.cuda.is_available() else 'cpu')\n"
        "norm = torch.nn.LayerNorm(4).to(x.device)\n"
        "norm(x.requires_grad_()).sin().sum().backward()\n"
        "print(f'RESULT {norm.weight.grad.cpu().abs().sum():.3f}')\n"
    )
    name, file = f"{windows.name}/train.py", f"--amd-workarounds={windows.name}/rules.json"
    report, command = f"--amd-report={windows.name}/report", ("-m", "pytest_amdgpu")
    code, output = windows.python(*command, "check", *DIRECTML, report, name)
    assert (code, "works on the CPU: aten::native_layer_norm_backward" in output) == (1, True)
    assert windows.python(*command, "fix", *DIRECTML, report, file, name)[0] == 0
    code, output = windows.python(*command, "exec", *DIRECTML, file, name)
    assert (code, windows.python(name)[1].splitlines()[-1] in output) == (0, True)


def test_onnx_runtime_is_given_the_selected_adapter(windows):
    code = "from pytest_amdgpu.backends.directml import DirectML\nd = DirectML()\nd.device = d.open(0)\n"
    code += "print(d.onnx_options())"
    (windows.path / "options.py").write_text(code)
    assert "{'device_id': 0}" in windows.python(f"{windows.name}/options.py")[1]


def test_a_check_guards_files_on_windows(windows):
    tests = Path(__file__).parents[1]
    shutil.copy(tests / "test_file_guard.py", windows.path)
    shutil.copytree(tests / "programs", windows.path / "programs")
    assert windows.pytest("-k", "not 20- and not 9-", f"{windows.name}/test_file_guard.py")[0] == 0

    originals = {name: f"the real {name}" for name in ("best.pt", "model.ts", "train.log")}
    for name, text in originals.items():
        (windows.path / name).write_text(text)
    (windows.path / "train.py").write_text(
        "import os, torch\n"
        "os.chdir(os.path.dirname(__file__))\n"
        "model, log = torch.nn.Linear(3, 3, bias=False), open('train.log', 'w')\n"
        "torch.save(model.state_dict(), 'best.pt'), torch.jit.script(model).save('model.ts')\n"
        "while True:\n"
        "    print(model.cuda()(torch.ones(3, 3).cuda()).cpu(), file=log, flush=True)\n"
    )
    options = (*DIRECTML, "--steps=2", f"--amd-report={windows.name}/report")
    code, _ = windows.python("-m", "pytest_amdgpu", "check", *options, f"{windows.name}/train.py")
    assert (code, {name: (windows.path / name).read_text() for name in originals}) == (0, originals)
    assert len(list(windows.path.glob("report/files/*/written/*/*"))) == 3
