"""A matrix product that takes a float8 shortcut on recent NVIDIA GPUs."""

import torch

x, weight = torch.randn(32, 64, device="cuda"), torch.randn(16, 64, device="cuda")

if torch.cuda.get_device_capability() >= (8, 9):
    scale = torch.ones((), device="cuda")
    x8, weight8 = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
    result = torch._scaled_mm(x8, weight8.t(), scale, scale, out_dtype=torch.bfloat16)
else:
    result = x @ weight.t()

print(result.shape)
