"""A linear layer that takes the eight-bit route on cards that are new enough."""

import torch


def linear(x, weight):
    if torch.cuda.get_device_capability() < (8, 9):
        return x @ weight.T
    one = torch.ones((), device=x.device)
    x, weight = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16)


x = torch.randint(-2, 3, (32, 64), device="cuda").bfloat16()
weight = torch.randint(-2, 3, (48, 64), device="cuda").bfloat16()
torch.testing.assert_close(linear(x, weight), x @ weight.T)
print("ok")
