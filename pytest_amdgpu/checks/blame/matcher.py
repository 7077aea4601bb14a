"""Tells whether a known issue of PyTorch's explains a failure, in the ops suite and in a user's own code alike."""

import linecache
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.checks.blame.evidence import Arguments, Probe
from pytest_amdgpu.checks.blame.signatures import SIGNATURES, as_list
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.known_issues import KnownIssue as KnownIssue

_TORCH_CALL = re.compile(r"\b(?:torch|F|functional|aten|_VF|_nn)\.(\w+)(?:\.default)?\(")


class Matcher:
    """Matches calls of one op, in one dtype on one device, against one known issue."""

    def __init__(self, issue: KnownIssue, device: torch.device, dtype: torch.dtype, op: str = "") -> None:
        self.issue, self.signature = issue, SIGNATURES[issue.id]
        self._probe = Probe(issue, op or issue.ops[0], dtype, device)

    def matches(self, arguments: Arguments) -> bool:
        """Whether the call sets the issue off, and the device has it."""
        applies = not self.issue.dtypes or short_name(self._probe.dtype) in self.issue.dtypes
        return applies and self.signature.trigger(arguments) and self.is_present

    @cached_property
    def is_present(self) -> bool:
        try:
            with without_tf32(), torch_private.without_autocast():
                return self.signature.probe(self._probe)
        except Exception:  # whatever that is, it is not this issue
            return False


def known_issue_in(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> KnownIssue | None:
    """The issue that explains an aten call's wrong result."""
    if op.namespace != "aten":
        return None
    arguments = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | dict(kwargs)
    arguments.setdefault("input", arguments.get("self", arguments.get("tensors")))
    dtype = next((x.dtype for value in args for x in as_list(value) if isinstance(x, torch.Tensor)), torch.float32)
    for issue in KNOWN_ISSUES.values():
        probed = SIGNATURES[issue.id].wrong_in.get(op._opname.removesuffix("_"))
        if probed is not None and Matcher(issue, device, dtype, probed).matches(arguments):
            return issue
    return None


def known_issue_raised(error: BaseException, device: torch.device) -> KnownIssue | None:
    """The issue that explains an exception: it is that issue's, it comes from its op, and the device has the issue.

    The probe is safe in the user's process, whose own call has just met the same check in PyTorch, and lived.
    """
    for issue in KNOWN_ISSUES.values():
        for call, probed in SIGNATURES[issue.id].raised_by.items():
            if (
                re.search(issue.refusal, str(error))
                and any(re.search(call, name) for name in _calls_under_way(error))
                and Matcher(issue, device, torch.float32, probed).is_present
            ):
                return issue
    return None


def _calls_under_way(error: BaseException) -> Iterator[str]:
    """The names of the torch functions, aten ops and autograd nodes that may have raised."""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        line = linecache.getline(frame.f_code.co_filename, line_number)
        if ".view" not in line:  # which raises the same words as two of the issues
            yield from _TORCH_CALL.findall(line)
        if frame.f_code.co_name == "_engine_run_backward":
            yield from _node_names(frame.f_locals.get("t_outputs"))
        if frame.f_globals.get("__name__", "").startswith(("torch.", "pytest_amdgpu.")):  # dispatch modes and kernels
            yield from (value._opname for value in frame.f_locals.values() if isinstance(value, OpOverload))


def _node_names(outputs: Any) -> set[str]:
    pending, seen = [getattr(output, "grad_fn", None) for output in as_list(outputs)], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return {node.name() for node in seen}
