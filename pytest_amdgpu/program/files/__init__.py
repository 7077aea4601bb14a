"""Keeps the originals of the files that a checked program changes, and puts them back if we stop it.

`seccomp` or `audit` announces each change before it happens, and `undo_log` keeps what it would destroy.
"""
