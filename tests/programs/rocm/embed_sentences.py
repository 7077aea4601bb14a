"""Embeds a batch on this process's card, whether or not it is one of several workers."""

import torch


def own_device():
    index = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return torch.device("cuda", index)


device = own_device()
table = torch.nn.Embedding(100, 16).to(device)
vectors = table(torch.randint(100, (4, 12), device=device)).mean(1)
assert vectors.shape == (4, 16)
print("ok")
