"""All of attention's results, in float64, in time that grows only linearly with the length.

No projection gets past a softmax. But the queries and the upstream gradient repeat every few rows, so there are few
distinct rows of scores, and a causal mask only makes each row's sums stop at another key.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_amdgpu.suites.kernels.shapes import QUERY_PERIOD


def results(*operands: Tensor, upstream: Tensor | None, causal: bool) -> list[Tensor]:
    """The output; or, with an upstream gradient, the gradients of the query, the key and the value."""
    query, key, value = operands
    found = [torch.empty(x.shape) for x in (operands[:1] if upstream is None else operands)]
    group = query.shape[1] // key.shape[1]
    for sequence, head in itertools.product(*map(range, key.shape[:2])):
        of_queries, of_keys = (sequence, slice(head * group, (head + 1) * group)), (sequence, head)
        gradient = None if upstream is None else upstream[of_queries].double()
        parts = _one_head(query[of_queries], key[of_keys].double(), value[of_keys].double(), gradient, causal)
        found[0][of_queries] = parts[0]
        for whole, part in zip(found[1:], parts[1:], strict=True):
            whole[of_keys] = part
    return found


def _one_head(query: Tensor, key: Tensor, value: Tensor, upstream: Tensor | None, causal: bool) -> list[Tensor]:
    rows, factor = query.shape[1], 1 / math.sqrt(query.shape[2])
    key.requires_grad_(upstream is not None)
    value.requires_grad_(upstream is not None)

    def sums(weights: Tensor, terms: Tensor) -> Tensor:
        """For each row, over the keys that it sees. `weights` has only the distinct rows."""
        if not causal:
            return (weights @ terms)[:, torch.arange(rows) % QUERY_PERIOD]
        period = weights.shape[1]
        blocks: Tensor = F.pad(weights, (0, -rows % period)).unflatten(2, (-1, period)).transpose(1, 2)
        terms = F.pad(terms, (0, 0, 0, -rows % period)).unflatten(0, (-1, period))
        earlier = F.pad((blocks @ terms).cumsum(1)[:, :-1], (0, 0, 0, 0, 1, 0))
        return (earlier + blocks.tril() @ terms).flatten(1, 2)[:, :rows]

    weights = (query[:, :QUERY_PERIOD].double() @ key.T * factor).exp()
    totals = sums(weights, torch.ones(len(key), 1, dtype=torch.float64))
    output = sums(weights, value) / totals
    if upstream is None:
        return [output]
    with torch.no_grad():
        pulls = upstream[:, :QUERY_PERIOD] @ value.T
        mean_pull = (upstream * output).sum(-1, keepdim=True)
        of_query = (sums(weights * pulls, key) - mean_pull * sums(weights, key)) * factor / totals
    return [of_query, *torch.autograd.grad(output, (key, value), upstream)]


def scale_of(result: Tensor) -> Tensor:
    """Rows differ in size: under a causal mask the first average few keys, and their gradients' terms cancel."""
    rows = result.square().mean(-1, keepdim=True)
    nearby = F.max_pool1d(rows.mean((0, 1)).T, 5, 1, 2).T
    return torch.maximum(rows, nearby).clamp_min(rows.mean()).sqrt()
