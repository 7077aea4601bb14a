"""How far a model or a workload may be off, and why. The ops suite has its own model, in ops/tolerance.py.

Errors are L2 distances, relative to the reference.
"""

import torch

# One op of a model

# Measured on five pretrained models: no healthy op exceeded 1e-6 in float32 or 2.5e-3 in float16, and no op with a
# fault of 1% was below 4.7e-3. One rounding to bfloat16 costs 1.7e-3, and its limit is two whole ulps, so 3% shows.
OP_LIMITS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
CANCELLATION_MARGIN = 2
"""Where terms cancel, an op may be off by this many times what rounding does to it on the CPU."""
DRIFT_MARGIN = 3
"""The same, for the part of its error that only rescales the result."""
LEAST_INNER_ROUNDING = 1e-5
"""cuDNN's float32 recurrent networks are this far off."""
UPDATE_ULPS = 4
"""An op that updates a tensor is judged on its step, and may round the tensor by this much besides."""

BLOCK_MARGIN = 4
"""A compiled block of a few ops may be off by one op's limit, and by this many times the CPU's error in that dtype."""

# One op at the size of a real model, on top of OP_LIMITS

ELEMENT_MARGIN = 3
"""For one element among hundreds of millions. That is six ulps in bfloat16, where honest kernels reach about three."""
BACKWARD_SLACK = 2
"""Gradients start from rounded results, and libraries add their partial sums atomically, in half precision."""
ATTENTION_SLACK = 2
"""Its kernels round the probabilities between the two products, and unfused ones the scores too."""

# A whole model

# A coarse gate: whole healthy models reach 4.9e-3 in float16, while faults start at 2.9e-4.
OUTPUT_LIMITS = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}
PLAUSIBLE_ERROR = 0.1
"""Only keeps garbage from being timed. Loose enough for TF32 and half precision, which stay as the user has them."""
# One ReLU that changes sign moves a healthy float32 gradient by up to 1%, so finer faults are for the per-op check.
GRADIENT_LIMITS = {torch.float32: 0.05, torch.float16: 0.15, torch.bfloat16: 0.4}
ALL_GRADIENTS_LIMIT = GRADIENT_LIMITS[torch.float32]
"""For all gradients as one vector, on top of the output's limit, which allows for the dtype."""
FLIPS_IN_HALF = 0.1
"""The share of an integer output that may differ, since in half precision a near tie may fall either way."""
OUTPUT_MARGIN, INNER_MARGIN = 3.0, 6.0
"""For a sensitive model, times what rounding does on the CPU. Among hundreds of inner values, one strays further."""
ROUNDING_DEVIATIONS = {torch.float16: 0.4, torch.bfloat16: 0.4, torch.float32: 4.0, torch.float64: 4.0}
"""What rounding does to one op, in eps. Half-precision kernels work in float32 and round once; others, every term."""

# Training in step with a twin

TWIN_MARGIN = 4
"""Times what rounding the weights does to a gradient or an output; and times the output's limit, for the loss."""
NEGLIGIBLE_GRADIENT_SHARE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Some gradients are zero but for rounding: that of a bias before a norm, and all of them once the batch is learnt.

These are shares of the largest whole gradient so far.
"""
TWIN_UPDATE_LIMIT, WEIGHT_ROUNDING = 0.01, 1e-6
"""Shares of one update and of the float32 weight, whose own rounding can be much of a small update."""
DDP_LIMIT = OP_LIMITS[torch.float32]
"""A small, smooth model on one kind of card: only the order of its sums differs. On CPUs it is below 1e-6."""
BUFFER_SCALE = 0.1
"""A running mean is near zero, so each element is judged on this scale too, which is that of the activations."""

# An optimizer alone, on gradients from the CPU

OPTIMIZER_LIMIT = 1e-3
"""As for a float32 output: its rate is chosen so that the updates stand out from the rounding of the weights."""
MUON_LIMIT = 0.1
"""Muon orthogonalises in bfloat16."""

# Timing

UNFINISHED_SHARE, LEAST_UNFINISHED_SECONDS = 0.2, 0.005
"""How much of a round may come after `synchronize()`. Less than either is the cost of reading back, or noise."""
SLOW_COMPUTING, SLOW_MOVING = 30, 100
"""Times a call's float32 arithmetic, and its traffic. The naive conv3d of pytorch/pytorch#146998 takes some 300 times
the former. Honest kernels that reduce or gather are further from the bandwidth than products are from their rate."""
LEAST_SLOW_SECONDS = 0.02
"""Less may be launches, or a desktop's share of the GPU."""
DISTURBANCE = 2
"""With less than a part in this many of a core, or of the device's usual speed, times give no verdict."""
HELPFUL_SPEEDUP = 3
