import torch
from torch import nn

from pytest_amdgpu import Amd


def test_matches_cpu(amd: Amd) -> None:
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
    amd.assert_matches_cpu(model, torch.randn(32, 8), backward=True)
