"""What to do about a predicted blocker."""

import re

from pytest_amdgpu.workloads.workarounds import workaround_for

_WAYS = {
    r"bfloat16|float8": "Use float16 or float32.",
    r"complex": "Keep complex tensors, and so FFTs, on the CPU.",
    r"uint(16|32|64)": "Use int32 or int64.",
    r"autocast": "Leave autocast off, and use .half() for float16.",
    r"_thnn_fused_gru": "Replace nn.GRU by a loop of linear, sigmoid and tanh, or keep it on the CPU.",
    r"result becomes": "Cast the operands to one dtype first, as in `x * mask.to(x.dtype)`.",
    r"memory_format": "Leave channels_last out.",
    r"rank <=": "Reshape the tensor to fewer dimensions first.",
}


def way_round(symptom: str, is_blocker: bool) -> str:
    if tested := workaround_for(symptom):
        return tested.advice
    if not is_blocker:
        return ""
    known = (way for pattern, way in _WAYS.items() if re.search(pattern, symptom))
    return next(known, "Run this op on the CPU: move its inputs with .cpu(), and its result back.")
