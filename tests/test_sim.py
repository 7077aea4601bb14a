import copy

import pytest
import torch

from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.base.errors import SetupError


@pytest.fixture
def device():
    return open_device("")


def test_memory_is_counted_once_for_a_tensor_and_its_views(device):
    before = torch.sim.memory_allocated()
    tensor = torch.ones(1000, device=device)
    view = tensor[10:]
    del tensor
    assert torch.sim.memory_allocated() - before == 4000
    del view
    assert torch.sim.memory_allocated() == before


def test_autocast_follows_a_gpus_policies(device):
    layer = torch.nn.Linear(4, 4).to(device)
    with torch.autocast("sim"):
        output = layer(torch.ones(2, 4, device=device))
        assert (output.dtype, output.softmax(1).dtype) == (torch.float16, torch.float32)
    output.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_a_forgotten_transfer_is_an_error_as_on_a_gpu(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)
    assert (torch.ones(2, device=device) + torch.tensor(1.0)).tolist() == [2, 2]


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_fused_cells_match_the_cpu(device, layer):
    torch.manual_seed(0)
    on_cpu, data = layer(4, 3), torch.randn(5, 2, 4)
    on_device = copy.deepcopy(on_cpu).to(device)
    on_cpu(data)[0].square().sum().backward()
    on_device(data.to(device))[0].square().sum().backward()
    torch.testing.assert_close([p.grad.cpu() for p in on_device.parameters()], [p.grad for p in on_cpu.parameters()])


@pytest.mark.parametrize("fault", ["scale", "scael=2@add", "zeros@add if emtpy", "zeros@add,conv2d"])
def test_a_malformed_fault_is_refused(fault):
    with pytest.raises(SetupError):
        open_device(fault)
