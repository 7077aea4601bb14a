"""A recurrent tagger."""

from functools import partial

import torch
from torch import Tensor, nn

from pytest_amdgpu.suites.workloads.batches import counting_tokens
from pytest_amdgpu.suites.workloads.workload import Request, Workload


class LstmTagger(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.tokens(tokens))[0])
        return logits


def define(request: Request) -> Workload:
    """Returns the workload that trains the tagger on token sequences."""
    model = partial(LstmTagger, request.size(1024, 64), request.size(256, 16))
    tokens = partial(counting_tokens, 64, request.size(64, 6))
    return Workload(model, tokens, request.size(32, 8), partial(torch.optim.Adam, lr=0.01))
