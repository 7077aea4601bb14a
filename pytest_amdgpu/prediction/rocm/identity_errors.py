"""Tells from the source whether an exception follows from what the program read about its GPU.

It starts at the failing statement and the conditions around it, and follows their names back through assignments,
calls and imports. It follows only plain values, so a failed comparison of tensors is not put down to the GPU's name.
"""

import ast
import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, Literal

from packaging.version import Version

from pytest_amdgpu.prediction.handlers import parsed_module

Topic = Literal["version", "capability", "name", "memory"]

_READS: dict[Topic, re.Pattern[str]] = {
    "version": re.compile(
        r"\bversion\.(cuda|hip)\b|\bcudnn\.version\b|\btorch\.__version__(?=.*'\+?cu)|'\+?cu.*torch\.__version__"
    ),
    "capability": re.compile(r"get_device_capability|get_arch_list|get_device_properties\(.*\)\.m(aj|in)or"),
    "name": re.compile(r"get_device_name|get_device_properties\([^()]*\)\.name"),
    "memory": re.compile(r"get_device_properties\(.*\)\.total_memory"),
}
_PROPERTIES: dict[str, Topic] = {"major": "capability", "minor": "capability", "name": "name", "total_memory": "memory"}
_FROM_PLAIN_VALUES = (AssertionError, AttributeError, LookupError, TypeError, ValueError)
_PLAIN = (type(None), bool, int, float, str, tuple, list, Version)
_MOST_FRAMES, _MOST_STEPS = 3, 200

_Step = tuple[ast.AST, str, Mapping[str, Any]]
"""A piece of code, its file, and what its names stand for."""


def identity_behind(error: BaseException) -> Topic | None:
    """Finds which fact about the GPU led the program to raise this error, if any did."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not _only_passes_on(frame)]
    if not frames or frames[-1][0].f_globals.get("__name__", "").partition(".")[0] in ("torch", "pytest_amdgpu"):
        return None
    for depth, (frame, line) in enumerate(reversed(frames[-_MOST_FRAMES:])):
        path = list(_around(parsed_module(frame.f_code.co_filename), line))
        if not path:
            return None
        is_deliberate = isinstance(path[-1], ast.Raise | ast.Assert) or isinstance(error, SystemExit)
        if not depth and not is_deliberate and not isinstance(error, _FROM_PLAIN_VALUES):
            return None
        # An error of a function's own can follow from its caller only through the call's arguments.
        starts = _arguments(path[-1]) if depth else _deciding(path, is_deliberate)
        names = {**frame.f_globals, **frame.f_locals}
        if topic := _follow([(node, frame.f_code.co_filename, names) for node in starts]):
            return topic
    return None


def capability_led_to(error: BaseException) -> Topic | None:
    """Finds whether the code reached a failed import through a test for one of NVIDIA's generations."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not _only_passes_on(frame)]
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__", "").partition(".")[0] != "torch"]
    for frame, line in own[-1:]:
        file, names = frame.f_code.co_filename, {**frame.f_globals, **frame.f_locals}
        tests = [node.test for node in _around(parsed_module(file), line) if isinstance(node, ast.If)]
        if _follow([(test, file, names) for test in tests[-1:]]) == "capability":
            return "capability"
    return None


def _only_passes_on(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package == "packaging" or package in sys.stdlib_module_names or frame.f_code.co_name == "exit_and_note"


def _around(node: ast.AST | None, line: int) -> Iterator[ast.stmt]:
    """The statements that hold a line, the outermost first."""
    for child in ast.iter_child_nodes(node) if node else ():
        if getattr(child, "lineno", 0) <= line <= getattr(child, "end_lineno", 0):
            if isinstance(child, ast.stmt):
                yield child
            yield from _around(child, line)
            return


def _arguments(statement: ast.stmt) -> list[ast.AST]:
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return [argument for call in calls for argument in (*call.args, *call.keywords)]


def _deciding(path: list[ast.stmt], is_deliberate: bool) -> list[ast.AST]:
    """The expressions that decided on the failure."""
    failing = path[-1]
    if isinstance(failing, ast.If | ast.While | ast.Assert):
        return [failing.test]
    conditions: list[ast.AST] = [node.test for node in path if isinstance(node, ast.If)]
    if not is_deliberate:
        return [failing]
    return [failing, *conditions[-1:]]


def _follow(steps: list[_Step]) -> Topic | None:
    seen: set[tuple[str, str]] = set()
    for node, file, names in steps:
        text = ast.unparse(node)
        if topic := next((topic for topic, read in _READS.items() if read.search(text)), None):
            return topic
        for used in ast.walk(node):
            if isinstance(used, ast.Attribute) and used.attr in _PROPERTIES and _is_properties(used.value, names):
                return _PROPERTIES[used.attr]
            is_read = isinstance(used, ast.Name | ast.Attribute) and isinstance(used.ctx, ast.Load)
            if is_read and (key := (file, ast.unparse(used))) not in seen and len(steps) < _MOST_STEPS:
                seen.add(key)
                steps += _origins(used, file, names)
    return None


def _is_properties(node: ast.AST, names: Mapping[str, Any]) -> bool:
    return hasattr(type(_value_of(node, names)), "warp_size")


def _origins(used: ast.AST, file: str, names: Mapping[str, Any]) -> Iterator[_Step]:
    value = _value_of(used, names)
    if inspect.isfunction(function := getattr(value, "__wrapped__", value)):
        code = function.__code__
        if function.__module__.partition(".")[0] not in ("torch", "pytest_amdgpu", *sys.stdlib_module_names):
            for node in _around(parsed_module(code.co_filename), max(line or 0 for *_, line in code.co_lines())):
                if isinstance(node, ast.FunctionDef) and node.name == code.co_name and _only_asks(node):
                    yield from ((part, code.co_filename, function.__globals__) for part in node.body)
    elif isinstance(value, _PLAIN):
        yield from _assignments(ast.unparse(used), file, names)


def _only_asks(function: ast.FunctionDef) -> bool:
    """A short function, such as `is_hopper()`. A long one may read the GPU's identity for any other reason."""
    return (function.end_lineno or 0) - function.lineno < 25


def _assignments(name: str, file: str, names: Mapping[str, Any]) -> Iterator[_Step]:
    module = parsed_module(file)
    for node in ast.walk(module) if module else ():
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            if any(ast.unparse(part) == name for part in parts):
                yield node.value, file, names
        elif isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            package = str(names.get("__package__") or "").rsplit(".", max(node.level - 1, 0))[0] if node.level else ""
            source = sys.modules.get(".".join(filter(None, [package, node.module])))
            if (other := getattr(source, "__file__", None)) and other != file:
                yield ast.Name(name, ast.Load()), other, vars(source)


def _value_of(node: ast.AST, names: Mapping[str, Any]) -> Any:
    """Found without running any code. A name that is out of scope counts as None, and so is followed."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_of(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None
