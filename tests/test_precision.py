"""Precision flags are off during a check, and as they were afterwards, whichever of torch's two APIs set them."""

import json
import os
import random
import subprocess
import sys

import pytest

# torch can't be returned to the state that it starts in, so each sequence gets a fork of a fresh process.
PROGRAM = """
import json, os, sys, torch
from torch import backends
from torch.backends import cuda, cudnn, mkldnn
from pytest_amdgpu.numerics.precision import without_tf32

def read(getters):
    found = {}
    for getter in getters:
        try:
            found[getter] = eval(getter)
        except (RuntimeError, AttributeError) as error:
            found[getter] = type(error).__name__
    return found

def run(getters, before, within, after, checked):
    seen = {"inside": [], "after": []}
    def apply(statement):
        try:
            exec(statement)
        except (AttributeError, TypeError, RuntimeError):  # an older torch lacks this switch or value
            pass
    for statement in before:
        apply(statement)
    if checked:
        with without_tf32():
            with without_tf32():
                seen["inside"].append(read(getters))
            exec(within)
            seen["inside"].append(read(getters))
    for statement in ["pass", *after]:
        apply(statement)
        seen["after"].append(read(getters))
    return seen

for job in json.load(sys.stdin):
    if not os.fork():
        try:
            print(json.dumps(run(*job)), flush=True)
        except Exception as error:
            print(json.dumps({"error": repr(error)}), flush=True)
        os._exit(0)
    os.wait()
"""
PARENTS = ["backends", "cudnn"]
KERNELS = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"]
OLD_FLAGS = [
    "cudnn.allow_tf32",
    "cuda.matmul.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
]
OFF = {
    **dict.fromkeys(OLD_FLAGS, False),
    "torch.get_float32_matmul_precision()": "highest",
    "cuda.matmul.allow_fp16_accumulation": False,
    "cuda.fp16_bf16_reduction_math_sdp_allowed()": False,
    **{f"{owner}.fp32_precision": "ieee" for owner in KERNELS},
}
GETTERS = [
    *OFF,
    *(f"{owner}.fp32_precision" for owner in (*PARENTS, "mkldnn")),
    "cuda.matmul.allow_fp16_reduced_precision_reduction_split_k",
]
INHERITED = [f"{owner}.fp32_precision = {value!r}" for owner in PARENTS for value in ("ieee", "tf32", "none")]
SETTERS = [
    *INHERITED,
    *(f"{owner}.fp32_precision = {value!r}" for owner in KERNELS for value in ("ieee", "tf32", "none")),
    *(f"{owner}.fp32_precision = 'bf16'" for owner in ("backends", "mkldnn", "mkldnn.matmul", "mkldnn.conv")),
    *(f"mkldnn.set_flags(_fp32_precision={value!r})" for value in ("bf16", "none")),
    *(f"{flag} = {value}" for flag in OLD_FLAGS for value in (True, False)),
    *(f"torch.set_float32_matmul_precision({value!r})" for value in ("highest", "high", "medium")),
    "cuda.matmul.allow_fp16_accumulation = True",
    "cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)",
    "cuda.allow_fp16_bf16_reduction_math_sdp(True)",
]

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def with_and_without_a_check(sequences):
    jobs = [[GETTERS, *sequence, checked] for sequence in sequences for checked in (True, False)]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], input=json.dumps(jobs), capture_output=True, text=True, check=True
    )
    results = [json.loads(line) for line in done.stdout.splitlines()]
    return zip(sequences, results[::2], results[1::2], strict=True)


def test_a_check_turns_every_shortcut_off_and_leaves_no_trace():
    generator = random.Random(0)
    starts = [[], *([setter] for setter in SETTERS), *(generator.choices(SETTERS, k=6) for _ in range(30))]
    sequences = [(start, "pass", [*INHERITED, *generator.choices(SETTERS, k=4)]) for start in starts]
    sequences.append((["backends.disable_global_flags()"], "pass", []))
    for sequence, checked, plain in with_and_without_a_check(sequences):
        assert checked.get("after", checked) == plain["after"], sequence
        present = [getter for getter in OFF if plain["after"][0][getter] != "AttributeError"]
        for inside in checked["inside"]:
            assert [getter for getter in present if inside[getter] != OFF[getter]] == [], sequence


def test_a_model_may_set_flags_of_its_own_during_a_check():
    starts = [[], ["backends.fp32_precision = 'tf32'"], ["cudnn.conv.fp32_precision = 'ieee'"]]
    sequences = [(start, "with cudnn.flags(enabled=False): pass", []) for start in starts]
    for sequence, checked, plain in with_and_without_a_check(sequences):
        assert checked.get("after", checked) == plain["after"], sequence
        assert checked["inside"][-1]["cudnn.allow_tf32"] is False
