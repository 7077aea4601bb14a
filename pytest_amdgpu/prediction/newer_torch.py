"""What torch 2.4.1, to which DirectML is pinned, runs where a newer torch runs something else."""

OLDER_NAMES = {
    "aten::_safe_softmax": "aten::_softmax.out",
}
