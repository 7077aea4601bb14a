"""Tells from the stack's source whether an exception would be caught, before it is raised.

A prediction carries on past a device's refusal, unless the code has its own answer to it. In doubt the answer is yes:
the exception is then really raised, which at worst leaves later blockers unlisted.
"""

import ast
import dis
import inspect
import linecache
import re
import sys
import threading
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

Names = Mapping[str, Any]
Guard = ast.ExceptHandler | ast.withitem

# These catch everything, but only to report it.
_RUNNERS = ("pytest_amdgpu.commands.", "pytest_amdgpu.program.", "pytest_amdgpu.session.")
_CATCHING_NAME = re.compile(r"raises|suppress", re.IGNORECASE)


def callers() -> list[FrameType]:
    """The frames that an exception would pass on its way out of the test or program, the innermost first."""
    frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
    if isinstance(threading.current_thread(), threading._DummyThread):  # autograd's, while `backward()` waits
        frames += [frame for frame, _ in walk_stack(sys._current_frames()[threading.main_thread().ident or 0])]
    inside = takewhile(lambda frame: not _starts_the_code(frame), frames)
    return [frame for frame in inside if not str(frame.f_globals.get("__name__")).startswith(_RUNNERS)]


def _starts_the_code(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("_multicall", "_callTestMethod", "_callSetUp", "_bootstrap_inner")


def would_be_caught(error: type[BaseException]) -> bool:
    """Whether some caller would handle an exception of this type. Where the source can't tell, it says yes."""
    known: type[BaseException] | None = error
    for frame in callers():
        guards = _guards(frame.f_code, frame.f_lineno)
        if guards is None:
            return True
        for guard in guards:
            names = ChainMap(dict(frame.f_locals), frame.f_globals, frame.f_builtins)
            if _catches(guard, known, names):
                return True
            if isinstance(guard, ast.ExceptHandler) and _matches(guard, known, names) and _raises_another(guard):
                known = None
    return False


def _catches(guard: Guard, error: type[BaseException] | None, names: Names) -> bool:
    """`error` is None once a handler has replaced it with another."""
    if isinstance(guard, ast.withitem):
        return _swallows(guard.context_expr, error, names)
    return _matches(guard, error, names) and (_jumps_out(guard) or not isinstance(guard.body[-1], ast.Raise))


def _jumps_out(node: ast.AST, in_own_loop: bool = False) -> bool:
    """A `continue` in a loop of the handler's own stays inside it, as in `nn.Module`'s handler that runs hooks."""
    if isinstance(node, ast.Return | ast.Continue | ast.Break):
        return isinstance(node, ast.Return) or not in_own_loop
    in_own_loop |= isinstance(node, ast.For | ast.AsyncFor | ast.While)
    return any(_jumps_out(child, in_own_loop) for child in ast.iter_child_nodes(node))


def _raises_another(handler: ast.ExceptHandler) -> bool:
    raised = [node.exc for node in ast.walk(handler) if isinstance(node, ast.Raise) and node.exc]
    return any(ast.unparse(expression) != handler.name for expression in raised)


def _matches(handler: ast.ExceptHandler, error: type[BaseException] | None, names: Names) -> bool:
    if error is None or handler.type is None:
        return True
    listed = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return any(not isinstance(kind := _value(part, names), type) or issubclass(error, kind) for part in listed)


def _swallows(expression: ast.expr, error: type[BaseException] | None, names: Names) -> bool:
    """Whether the context manager of a `with` may keep the exception from going further."""
    maker = expression.func if isinstance(expression, ast.Call) else expression
    manager = _value(maker, names)
    if _CATCHING_NAME.search(f"{ast.unparse(maker)} {getattr(manager, '__name__', '')}"):
        return True
    if inspect.isgeneratorfunction(generator := inspect.unwrap(manager)):  # made by `contextmanager`
        code, names = generator.__code__, ChainMap(generator.__globals__, generator.__builtins__)
        yields = [node.lineno for node in _nodes(code) if isinstance(node, ast.Yield)]
        return any(_catches(guard, error, names) for line in yields for guard in _guards(code, line) or ())
    if not inspect.isfunction(leave := getattr(manager, "__exit__", None)) and not inspect.ismethod(leave):
        return False
    returned = [node.value for node in _nodes(leave.__code__) if isinstance(node, ast.Return) and node.value]
    return any(not isinstance(value, ast.Constant) or value.value for value in returned)


def _value(expression: ast.expr, names: Names) -> Any:
    """What a dotted name stands for, found without running any code; otherwise None."""
    if isinstance(expression, ast.Attribute):
        return inspect.getattr_static(_value(expression.value, names), expression.attr, None)
    return names.get(expression.id) if isinstance(expression, ast.Name) else None


@cache
def parsed_module(file: str) -> ast.Module | None:
    """Returns a source file's syntax tree, or None if it can't be read or parsed."""
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(file))) else None
    except SyntaxError:  # the file has changed since
        return None


def _nodes(code: CodeType) -> Iterator[ast.Return | ast.Yield]:
    lines = {line for _, _, line in code.co_lines()}
    return (node for node in _jumps(code.co_filename) if node.lineno in lines)


@cache
def _jumps(file: str) -> list[ast.Return | ast.Yield]:
    module = parsed_module(file)
    return [node for node in ast.walk(module) if isinstance(node, ast.Return | ast.Yield)] if module else []


def _guards(code: CodeType, line: int) -> list[Guard] | None:
    """The handlers and context managers around a line, the innermost first. None if they can't be read."""
    if not _has_handlers(code):
        return []
    file = code.co_filename
    if frozen := re.fullmatch(r"<frozen (.+)>", file):  # such as runpy and the import system
        file = getattr(sys.modules.get(frozen[1]), "__file__", file)
    return _guards_in(file, line) if parsed_module(file) else None


@cache
def _has_handlers(code: CodeType) -> bool:
    return any(instruction.opname in ("POP_EXCEPT", "RERAISE") for instruction in dis.get_instructions(code))


@cache
def _guards_in(file: str, line: int) -> list[Guard]:
    def holds(node: ast.AST) -> bool:
        return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", line)

    guards: list[Guard] = []
    around: list[Any] = [parsed_module(file)]
    for node in around:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            guards = []
        elif isinstance(node, ast.With | ast.AsyncWith) and any(map(holds, node.body)):
            guards = [*reversed(node.items), *guards]
        elif hasattr(node, "handlers") and any(map(holds, node.body)):
            guards = [*node.handlers, *guards]
        around += filter(holds, ast.iter_child_nodes(node))
    return guards
