import pytest

SUITE = ("--amd-backend=sim", "--amd-suite=ops")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--amd-backend=directm"], "unknown backend 'directm'. Did you mean 'directml'"),
        (["--amd-backend="], "the value is empty"),
        (["--amd-backend=my module:x"], "is not MODULE:DEVICE"),
        (["--amd-backend=no_such_module:x"], "`import no_such_module` failed"),
        (["--amd-backend=json:nowhere"], "torch has no device 'nowhere'"),
        (["--amd-backend=directml"], "the torch_directml package is not installed. Run `pip install torch-directml`"),
        (["--amd-backend=rocm"], "(torch.version.hip is None). Install a ROCm build"),
        (["--amd-backend=auto"], "no backend has a usable AMD GPU"),
        (["--amd-backend=sim", "--amd-device=3"], "there is no device 3. Found 0: Simulated device"),
        (["--amd-backend=sim", "--amd-device=-1"], "is not a device index"),
        (["--amd-suite=opps"], "Did you mean 'ops'?"),
        ([*SUITE, "--amd-dtypes=flaot32"], "Did you mean 'float32'"),
        ([*SUITE, "--amd-ops=add,conv2d"], "'nn.functional.conv2d'"),
        ([*SUITE, "--amd-ops=bitwise_and", "--amd-dtypes=fp16"], "do not exist in float16. They do in int64, bool"),
        ([*SUITE, "--amd-cases=layuot"], "Did you mean 'layout'?"),
        ([*SUITE, "--amd-depth=fast"], "Choose from: quick, standard, full"),
        ([*SUITE, "--amd-timeout=nan"], "is not a time limit"),
        ([*SUITE, "--amd-report=taken"], "it is a file. Choose another folder"),
        ([*SUITE, "--amd-report=taken/below"], "cannot write to the folder"),
        ([*SUITE, "--amd-variant=cudnn.benchmark"], "is not NAME=VALUE"),
        ([*SUITE, "--amd-variant=matmul_precision=hihg"], "Did you mean 'high'"),
        ([*SUITE, "--amd-data=taken"], "is not a folder"),
        (["-o", "amd_backend=vulcan"], "ini key amd_backend: unknown backend 'vulcan'"),
        (["--amd-model=hf:"], "names no model"),
        (["--amd-variant=nonsense"], "is not NAME=VALUE"),
        (["--amd-backend=sim", "--amd-ops=add"], "--amd-ops would do nothing in this run. Add --amd-suite"),
        (["--amd-layers=2"], "Add --amd-model=NAME"),
    ],
)
def test_is_refused_with_the_cause_and_no_traceback(pytester, run_pytest, args, message):
    (pytester.path / "taken").write_text("mine")
    result = run_pytest(*args)
    assert result.ret == 4
    assert message in result.stderr.str()
    assert "Traceback" not in result.stderr.str() + result.stdout.str()
    assert (pytester.path / "taken").read_text() == "mine"


@pytest.mark.parametrize("key", ["amd_basline", "amd-baseline", "AMD_BASELINE", "amdgpu_baseline"])
def test_a_misspelt_ini_key_does_not_turn_the_gate_off(pytester, key):
    pytester.makeini(f"[pytest]\n{key} = amd-baseline.json")
    result = pytester.runpytest_inprocess()
    assert result.ret == 4
    result.stderr.fnmatch_lines([f"*unknown ini key '{key}'. Did you mean 'amd_baseline'*"])


def test_spellings_that_people_use_select_the_same_cells(run_pytest):
    def collected(*args):
        return [line for line in run_pytest("--collect-only", "-q", *args).outlines if "::" in line]

    plain = collected("--amd-suite=ops", "--amd-ops=add,div.*", "--amd-dtypes=float16,bool")
    assert len(plain) == 10
    assert collected("--amd-suite=OPS", "--amd-ops=torch.add, div", "--amd-dtypes=torch.half, Bool,") == plain
