"""The real torch-directml plugin. Its routing is real here, and its values are not."""

import shutil
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
DIRECTML = "--amd-backend=directml"
USES_THE_DEVICE = (
    "def test_copy(dml_device):\n    import torch\n    assert torch.ones(2).to(dml_device).cpu().tolist() == [1, 1]"
)


@pytest.fixture(autouse=True)
def null_adapter(null_adapter_libraries, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(null_adapter_libraries))


def test_the_whole_float32_suite_finishes_and_finds_fallbacks_and_aborts(run_pytest, read_matrix):
    report = CHECKOUT / "build/prediction/directml"  # the prediction benchmark reads it too
    options = ("--amd-suite=ops", "--amd-dtypes=float32", "--amd-depth=quick", f"--amd-report={report}")
    result = run_pytest(DIRECTML, *options, "-n2", "-q")
    matrix = read_matrix(report)
    assert (result.ret, matrix["complete"], matrix["evidence"], matrix["uncatalogued_ops"]) == (1, True, "software", [])
    forward = {cell["name"]: cell for cell in matrix["cells"] if cell["phase"] == "forward"}
    assert 225 <= sum(cell["placement"] == "fallback" for cell in forward.values()) <= 275
    assert forward["lgamma"]["fallback_ops"] == ["aten::lgamma.out"]
    assert "aten::lerp.Scalar_out" in forward["lerp"]["fallback_ops"]
    assert {forward[name]["placement"] for name in ("add", "mm", "nn.functional.conv2d")} == {"device"}
    aborting = {name for name, cell in forward.items() if "unsupported data type" in cell["detail"]}
    assert {"fft.fft", "stft", "polar", "linalg.eig", "bfloat16", "to.float8_e4m3fn"} <= aborting
    assert 32 <= len(aborting) <= 35
    assert {forward[name]["status"] for name in aborting} == {"crash"}
    assert forward["nn.LSTM"]["status"] == forward["nn.functional.conv3d"]["status"] == "unsupported"


def test_every_family_runs_and_bfloat16_is_one_finding(run_pytest, read_matrix):
    result = run_pytest(DIRECTML, "--amd-suite=ops", "--amd-dtypes=bf16,fp32", "--amd-ops=lgamma,mul,cat,view")
    result.stdout.fnmatch_lines(["  high *bfloat16*abort the process*8 tests*"])
    cells = read_matrix()["by_id"]
    assert "Wrong dtype" in {problem["cause"] for problem in cells["ops/mul/float32/forward"]["problems"]}
    assert "inference_mode" in {problem["kind"] for problem in cells["ops/view/float32/forward"]["problems"]}


def test_any_failed_check_of_the_plugins_is_named_and_reported(run_pytest):
    result = run_pytest(DIRECTML, "--amd-suite=ops", "--amd-dtypes=fp32", "--amd-ops=unique", "--amd-cases=modes")
    result.stdout.fnmatch_lines(["*SIGABRT: Check failed: broadcast_sizes.size() >= sizes.size()*"])
    result.stdout.fnmatch_lines(["  * more dimensions than the kernel expects aborts the process*"])


def test_of_several_adapters_amds_discrete_one_is_chosen(pytester, run_pytest, monkeypatch):
    monkeypatch.setenv("NULL_ADAPTERS", "intel,software,amd-integrated,nvidia,amd")
    pytester.makepyfile(USES_THE_DEVICE)
    result = run_pytest(DIRECTML)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["amdgpu: directml on Null AMD Radeon (privateuseone:3*", "amdgpu: Not AMD hardware*"])
    run_pytest().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("adapters", "message"),
    [
        ("none", "lists no adapter"),
        ("software", "lists no adapter"),
        ("intel,nvidia", "--amd-any-vendor"),
        ("", "needs Windows or WSL2"),
    ],
)
def test_without_an_amd_adapter_it_exits_4_or_skips(pytester, run_pytest, monkeypatch, adapters, message):
    monkeypatch.setenv("NULL_ADAPTERS", adapters)
    if not adapters:
        monkeypatch.delenv("LD_LIBRARY_PATH")
    pytester.makepyfile(USES_THE_DEVICE)
    result = run_pytest(DIRECTML)
    assert result.ret == 4
    assert message in result.stderr.str()
    run_pytest().assert_outcomes(skipped=1)


def test_the_workload_suites_report_directmls_gaps(run_pytest, read_matrix, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run_pytest(DIRECTML, "--amd-suite=fallback,fp16,memory,throughput,export", "--amd-depth=quick", "-q")
    matrix = read_matrix()
    cells = matrix["by_id"]
    assert matrix["complete"]
    for adam in ("optim.Adam", "optim.Adam.for_loop", "cifar_cnn"):
        assert cells[f"fallback/{adam}/float32/optimizer"]["fallback_ops"] == ["aten::lerp.Scalar_out"]
    assert "lerp_" in cells["fallback/cifar_cnn/float32/optimizer"]["metrics"]["workaround"]
    assert {cells[f"fallback/{sgd}/float32/optimizer"]["placement"] for sgd in ("optim.SGD", "mnist")} == {"device"}
    assert {cells[f"fallback/lstm/float32/{phase}"]["status"] for phase in ("forward", "inference")} == {"unsupported"}
    assert cells["fp16/autocast/float16/forward"]["status"] == "unsupported"
    assert cells["memory/mnist/float32/training"]["metrics"]["fixed shapes"]["growth_per_step"]["device"] == 0


def test_the_largest_batch_ends_at_directmls_out_of_memory_error(run_pytest, read_matrix, monkeypatch):
    monkeypatch.setenv("NULL_ADAPTER_MB", "1024")
    run_pytest(DIRECTML, "--amd-suite=memory", "--amd-max-batch", "--amd-ops=cifar_cnn.max_batch")
    [cell] = read_matrix()["cells"]
    assert (cell["status"], cell["metrics"]["limited_by"]) == ("pass", "the device's memory")
    assert 100 < cell["metrics"]["largest_batch"] < 5000


def test_changing_the_examples_optimizer_to_adam_turns_its_gate_red(pytester, run_pytest):
    shutil.copytree(CHECKOUT / "examples/model_repository", pytester.path, dirs_exist_ok=True)
    assert run_pytest(DIRECTML, "--amd-update-baseline").ret == 0  # the null adapter's wrong values become known
    assert run_pytest(DIRECTML).ret == 0
    model = pytester.path / "model.py"
    model.write_text(model.read_text().replace("optim.SGD", "optim.Adam"))
    result = run_pytest(DIRECTML)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["E*CPU fallback aten::lerp.Scalar_out, 8 calls, from Adam.step (model.py:*"])


def test_an_isolated_test_survives_an_abort_and_every_kind_of_fallback_has_its_line(pytester, run_pytest):
    pytester.makepyfile(
        test_mine="""
        import torch

        def test_abort(dml_device): torch.ones(2).bfloat16().to(dml_device)
        def test_direct_call(dml_device): torch.ops.aten.lgamma(torch.ones(2).to(dml_device))
        def test_backward(amd):
            x = torch.ones(3, 4).to(amd.device).requires_grad_()
            x.index_select(0, torch.zeros(0, dtype=torch.long).to(amd.device)).sum().backward()
        def test_capabilities(amd):
            assert {name for name, has in amd.info.capabilities.items() if has} == {"float16", "float64"}
        """
    )
    result = run_pytest(DIRECTML, "--amd-isolate", "--amd-no-cpu-fallback")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            "*Invalid or unsupported data type BFloat16*",
            "E*CPU fallback aten::lgamma.out, 1 call, from test_mine.py:4.",
            "E*CPU fallback aten::index_add.out, 1 call, from Tensor.backward (test_mine.py:7).",
        ]
    )


def test_a_watched_fallback_may_take_a_number(pytester, run_pytest):
    pytester.makepyfile(
        test_mine="""
        import pytest, torch

        @pytest.mark.parametrize("x", [torch.tensor([3.0, 5.0]), torch.tensor(3.0), torch.tensor([3, 5])])
        @pytest.mark.parametrize("op", [torch.fmod, torch.copysign, torch.xlogy])
        @pytest.mark.parametrize("number", [2, 2.5])
        def test_it(dml_device, op, x, number):
            assert op(x.to(dml_device), number).dtype == op(x, number).dtype
        """
    )
    run_pytest(DIRECTML).assert_outcomes(passed=18)


def test_an_unchanged_cuda_program_meets_the_plugins_fallback_and_its_lack_of_autocast(pytester, read_matrix):
    shutil.copy(CHECKOUT / "examples/unchanged/train.py", pytester.path)
    check = (sys.executable, "-m", "pytest_amdgpu", "check", DIRECTML, "--steps=4", "train.py")
    assert pytester.run(*check).ret == 0
    assert read_matrix()["cells"][0]["fallback_ops"] == ["aten::lerp.Scalar_out"]
    result = pytester.run(*check, "--amp")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*Blocker*'AutocastPrivateUse1'*", "*At train.py:17*", "*Leave autocast off*"])
