"""What is no kernel, on the simulated devices: as the real plugin was measured, and as a GPU."""

import sys
from pathlib import Path

import pytest

KNOWN_DIFFERENCES = [
    *("Tensor.set_", "Tensor.to_sparse", "Tensor.to_sparse_coo"),  # the plugin raises nothing, and does nothing
    "Tensor.to_sparse_csr",  # the simulated device has no compressed sparse tensors
]
AS_MEASURED = """
import warnings, pytest
from tools.measure_profile import surface as measuring
from pytest_amdgpu.prediction.imitation import Imitation
from pytest_amdgpu.prediction.ledger import Ledger, keeping
from pytest_amdgpu.prediction.profile import directml

warnings.simplefilter("ignore")
measuring.__name__ = "a_users_module"  # our own code is let through to the storage
device, surface, compared = Imitation().open(0), directml().surface, 0
for name, probe in measuring.probes():
    if name in surface:
        with keeping(Ledger()) as ledger:
            try:
                probe(device)
                found = None
            except Exception as error:
                found = error
        rule, compared = surface[name], compared + 1
        if bool(rule) != bool(found) or (rule and rule.error != "TypeError" and not ledger.stopped_by_blocker(found)):
            print("differs:", name, rule and rule.message, repr(found)[:200], sep=" | ")
print("compared", compared)
"""
AS_A_GPU = """
import torch
from torch.utils.data import DataLoader

def test_the_accelerator(amd_device):
    kept = torch.ones(1000, device=amd_device)
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() >= kept.nbytes
    assert torch.accelerator.memory_stats()["allocated_bytes.all.peak"] >= kept.nbytes

def test_a_loader_that_pins(amd_device):
    for batch in DataLoader(torch.arange(4.0), 4, pin_memory=True):
        assert batch.to(amd_device, non_blocking=True).tolist() == [0, 1, 2, 3]

def test_counting_experts(amd_device):
    counts = torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32).to(amd_device), 3, 0, 2)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 0, 2])
"""


def test_the_prediction_agrees_with_the_measured_surface(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # for `tools`, which is not in the wheel
    lines = pytester.run(sys.executable, pytester.makepyfile(AS_MEASURED)).outlines
    assert [line.split(" | ")[1] for line in lines if line.startswith("differs")] == KNOWN_DIFFERENCES
    assert int(lines[-1].split()[1]) > 80


@pytest.mark.end_to_end
def test_what_libraries_do_on_any_gpu_works(pytester, run_pytest):
    pytester.makepyfile(AS_A_GPU)
    run_pytest("--amd-backend=sim").assert_outcomes(passed=3)
    run_pytest("--amd-backend=sim-directml", "-k", "not experts").assert_outcomes(passed=2)


def test_a_predicted_function_gets_none_of_our_arguments(pytester):
    pytester.makepyfile(mine="import sys, torch\ndef step(device): assert not sys.argv[1:]; torch.ones(2).to(device)")
    assert pytester.run(sys.executable, "-m", "pytest_amdgpu", "predict", "mine:step").ret == 0
