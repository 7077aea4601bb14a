"""Public reports of ROCm's faults, imitated on the simulated device. The kernels suite's tests have more."""

import pytest

from benchmarks.mutations.sizes import Planted

F = "nn.functional."
FLASH = f"{F}scaled_dot_product_attention.flash"
WRONG_NUMBERS = {
    "pytorch#189849": Planted("spoil@*flash_attention if head=512", FLASH, "bfloat16", paths="rocm"),
    "pytorch#194498": Planted("raise@*flash_attention if dtype=bfloat16", FLASH, "bfloat16", paths="rocm"),
    "pytorch#196745": Planted("spoil@_linalg_solve_ex if matrices=65536 and size=3", "linalg.solve", "float32"),
    "rocm-libraries#4757": Planted(
        "scale=1.1@miopen_batch_norm_backward if mixed", f"{F}batch_norm", "float16", backward=True, paths="rocm"
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("planted", WRONG_NUMBERS.values(), ids=WRONG_NUMBERS)
def test_a_reported_fault_is_found_at_the_default_depth(planted):
    assert planted.is_found()


def test_products_that_kill_python_cost_their_own_cells(run_pytest, read_matrix):
    """ROCm/pytorch#3283 and ROCm/TheRock#5723."""
    ops = f"--amd-ops=_grouped_mm,{F}scaled_mm,_weight_int8pack_mm"
    faults = "abort@_grouped_mm,_scaled_mm*"
    result = run_pytest(
        "--amd-backend=sim", "--amd-suite=ops", ops, "--amd-dtypes=bf16", "-k", "forward", faults=faults
    )
    statuses = {cell["name"]: cell["status"] for cell in read_matrix()["cells"]}
    assert statuses == {"_grouped_mm": "crash", f"{F}scaled_mm": "crash", "_weight_int8pack_mm": "pass"}
    assert result.ret == 1
