"""Chooses the half-precision type from the toolkit's release."""

import torch

release = int(torch.version.cuda.split(".")[0])
dtype = torch.bfloat16 if release >= 11 else torch.float16

layer = torch.nn.Linear(16, 4).to("cuda", dtype)
assert layer(torch.randn(8, 16, device="cuda", dtype=dtype)).isfinite().all()
print("ok")
