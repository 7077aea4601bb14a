"""The thresholds by which times are judged."""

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
