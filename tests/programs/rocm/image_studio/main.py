"""Doubles the size of an image."""

import torch
import torch.nn.functional as F

image = torch.rand(1, 3, 16, 16, device="cuda")
assert F.interpolate(image, scale_factor=2, mode="bilinear").shape == (1, 3, 32, 32)
print("ok")
