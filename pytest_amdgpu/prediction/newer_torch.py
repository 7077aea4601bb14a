"""What torch 2.4.1, to which DirectML is pinned, runs where a newer torch runs something else."""

OLDER_NAMES = {
    "aten::_safe_softmax": "aten::_softmax.out",
    # Optimizers have since been rewritten to use these.
    "aten::_foreach_lerp_.ScalarList": "aten::lerp.Scalar_out",
    "aten::_foreach_clone": "aten::copy_",
    "aten::_foreach_rsqrt": "aten::rsqrt.out",
    "aten::_foreach_rsqrt_": "aten::rsqrt.out",
}
