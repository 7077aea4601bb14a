"""Keeps secrets, user names, host names and home paths out of a matrix, which people publish."""

import contextlib
import getpass
import itertools
import re
import socket
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from pytest_amdgpu.base.dtypes import KNOWN
from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.causes import BY_CODE
from pytest_amdgpu.results.document import Cell, Culprit, Evidence, Matrix, Phase, Placement, Status
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.secrets import MASK, known_secrets, masked, secret_spans, secrets_in, with_masks

HIDDEN = "<hidden>"
_Results = TypeVar("_Results", Cell, Matrix)
_PACKAGE_PARENT = str(Path(__file__).parents[2])
# A folder's name may hold spaces, but where no separator follows, the rest of the sentence is not part of it.
_FOLDER = r"[^\\/\s\"'<>:;,()\[\]]+(?:(?: [^\\/\s\"'<>:;,()\[\]]+){1,3}(?=[\\/\"']))?"
_HOME = (
    r"(?:\\\\+wsl(?:\$|\.localhost)\\+[\w.-]+\\+home|(?:/var|/usr|/export)?/home|(?:/mnt|/cygdrive)?(?:/[a-z])?/Users"
    rf"|[A-Za-z]:[\\/]+(?i:Users|home))[\\/]+(?P<owner>{_FOLDER})|(?<![\w.+])/root\b"
)
# Other places where a name shows: pytest's temporary folder, a Windows share, a prompt or a mail address, and the
# names that Windows gives to computers. A matrix product, `query@key`, is none of these.
_NAMED = re.compile(
    r"(?<=pytest-of-)(?P<user>[\w.-]+)|(?<![\w:\\])\\\\(?P<server>[A-Za-z0-9][\w.-]+)(?=\\+\w)"
    r"|(?<![\w.-])(?P<login>[\w.-]{3,64})@(?P<host>[A-Za-z][\w-]{1,63})"
    r"(?:(?:\.[\w-]+)*\.(?:com|org|net|edu|gov|local|lan|internal|corp|[a-z]{2})\b(?![.(]\w)|(?=:[~/ ]|\$| ~))"
    r"|\b(?P<computer>(?:DESKTOP|LAPTOP|WIN)-[A-Z0-9]{7,11})\b"
)
# The parts of a script where a name may stand. Its code and its packed tensors must stay as they are.
_PROSE = re.compile(r"""\bb'[^']*'|(?P<prose>#.*|"[^"\n]*"|'[^'\n]*')""")
# These identify nobody, and hiding them would garble messages, as in "square root".
_COMMON = re.compile(
    r"(?i).{0,2}|root|users?|admin(istrator)?|runner|tests?|guest|public|default|shared|dev|build|local(host)?|host"
    r"|ubuntu|debian|linux|windows|docker|python|(py)?torch|aten|tensor|device|models?|error|the|and|not|[cg]pu|amd"
    r"|data|work(space|er)?|project|app|code|main|node|server"
    r"|radeon|rocm|hip|cuda|directml|dml|opencl|vulkan|sim|gfx\w+|(mi|rx)\d+[a-z]*|\d+"
)


def without_paths(text: str) -> str:
    """Makes a text fit to be stored.

    It masks secrets, shortens a module's path to what follows its import root and a home to `~`, and hides this
    machine's names.
    """
    return _hider(_own_names())(masked(encodable(text))) if text else text


def cell_without_secrets(cell: Cell) -> Cell:
    """Masks the credentials in a cell that was just measured.

    It keeps its id, which was masked when its test was collected.
    """
    return msgspec.structs.replace(_without_secrets(cell, [cell]), id=cell.id, name=cell.name)


def matrix_without_secrets(matrix: Matrix) -> Matrix:
    """Masks the credentials in a saved matrix, whose writer may have masked less."""
    cleaned = _without_secrets(matrix, matrix.cells)
    if cleaned is matrix:
        return matrix
    cells = [_renamed(cell, cell.name) for cell in cleaned.cells]
    return msgspec.structs.replace(cleaned, cells=list(_with_distinct_ids(cells)))


def _without_secrets(results: _Results, cells: list[Cell]) -> _Results:
    texts, scripts = set(_texts(results)) - _codes() - {cell.id for cell in cells}, _scripts(cells)
    known = known_secrets().union(*map(secrets_in, texts - scripts))
    changes = {text: _mask_in_script(text, known) if text in scripts else masked(text, known) for text in texts}
    changes = {text: hidden for text, hidden in changes.items() if hidden != text}
    cleaned: _Results = _replaced(results, changes) if changes else results
    return cleaned


def _mask_in_script(script: str, known: Collection[str]) -> str:
    """Only within comments and strings, so that it still runs."""
    if not (spans := secret_spans(script, known)):
        return script
    prose = [match for match in _PROSE.finditer(script) if match["prose"]]
    insides = [(match.start() + 1, match.end() - (not match[0].startswith("#"))) for match in prose]
    return with_masks(script, [(a, b) for a, b in spans if any(start <= a and b <= end for start, end in insides)])


@cache
def _codes() -> frozenset[str]:
    """Programs decide by these."""
    values = (value for field in (Status, Phase, Placement, Evidence, Culprit) for value in get_args(field))
    return frozenset({*BY_CODE, *KNOWN_ISSUES, *values, *catalogue()})


def hider_for(*matrices: Matrix) -> Callable[[str], str]:
    """Makes a function that hides user and host names in the texts of these matrices, from any machine.

    A name that shows in one of their paths is hidden wherever else it stands, too.
    """
    scripts = _scripts([cell for matrix in matrices for cell in matrix.cells])
    prose = {match["prose"] or "" for script in scripts for match in _PROSE.finditer(script)}
    texts = (set(_texts(list(matrices))) - scripts) | prose
    names = _own_names() | {name for text in texts for name in _names_in(text)}
    curated = _curated_names(matrices)
    return _hider(frozenset(name for name in names if not _as_words([name]).search(curated)))


def anonymous(matrix: Matrix) -> Matrix:
    """Returns a matrix that is fit to publish, with no user names, host names or home paths."""
    hide, texts, scripts = hider_for(matrix), set(_texts(matrix)) - _codes(), _scripts(matrix.cells)
    changes = {text: _hide_in_script(text, hide) if text in scripts else hide(text) for text in texts}
    changes = {text: hidden for text, hidden in changes.items() if hidden != text}
    if not changes:
        return matrix
    cleaned: Matrix = _replaced(matrix, changes)
    return msgspec.structs.replace(cleaned, cells=list(_with_distinct_ids(cleaned.cells)))


def _scripts(cells: list[Cell]) -> set[str]:
    return {cell.script for cell in cells} | {problem.script for cell in cells for problem in cell.problems}


def _curated_names(matrices: Iterable[Matrix]) -> str:
    """We chose these, so a user called adam or mnist must not rename them. Only users name the cells of `models`."""
    cells = (cell for matrix in matrices for cell in matrix.cells if not cell.traits.is_users)
    names = {name for cell in cells for name in (cell.suite, cell.name)}
    return "\n".join(name for name in names if not any(_names_in(name)))


def _hider(names: frozenset[str]) -> Callable[[str], str]:
    paths, words = _path_pattern(), _name_pattern(names)

    def hide(text: str) -> str:
        text = paths.sub(lambda match: "~" if match["home"] else "", text)
        if _may_name(text):
            text = _NAMED.sub(HIDDEN, text)
        return words.sub(HIDDEN, text) if words else text

    return hide


def _hide_in_script(script: str, hide: Callable[[str], str]) -> str:
    return _PROSE.sub(lambda match: hide(match[0]) if match["prose"] else match[0], script)


def _may_name(text: str) -> bool:
    """Spares most texts the slow pattern."""
    return any(sign in text for sign in ("@", "\\\\", "pytest-of-", "TOP-", "WIN-"))


def _names_in(text: str) -> Iterator[str]:
    yield from (match["owner"].rstrip(".") for match in _path_pattern().finditer(text) if match["owner"])
    for match in _NAMED.finditer(text) if _may_name(text) else ():
        yield from filter(None, match.groups())


@cache
def _own_names() -> frozenset[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    return frozenset(names)


@cache
def _path_pattern() -> re.Pattern[str]:
    roots = sorted({root for root in (*sys.path, _PACKAGE_PARENT) if len(Path(root).parts) > 1}, key=len, reverse=True)
    homes = [_HOME]
    with contextlib.suppress(RuntimeError):
        if len(Path.home().parts) > 2:  # on clusters it is often not under /home
            homes.append(re.escape(str(Path.home())) + r"(?![\w-])")
    return re.compile(rf"(?:{'|'.join(map(re.escape, roots))})[\\/]|(?P<home>{'|'.join(homes)})")


@cache
def _name_pattern(names: frozenset[str]) -> re.Pattern[str] | None:
    telling = [name for name in names if not _COMMON.fullmatch(name) and name.lower() not in _our_words()]
    return _as_words(telling) if telling else None


def _as_words(names: Iterable[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])", re.IGNORECASE)


@cache
def _our_words() -> Collection[str]:
    """A user called max must not rename the op."""
    values = (value for field in (Status, Phase, Placement, Evidence) for value in get_args(field))
    names = (*catalogue(), *KNOWN, *values)
    return set(re.findall(r"[a-z0-9]+", " ".join(names).lower()))


def _texts(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += (*item, *item.values())
        elif isinstance(item, msgspec.Struct):
            pending += msgspec.structs.astuple(item)


def _replaced(value: Any, changes: dict[str, str]) -> Any:
    if isinstance(value, str):
        return changes.get(value, value)
    if isinstance(value, list):
        return [_replaced(item, changes) for item in value]
    if isinstance(value, dict):
        return {changes.get(key, key): _replaced(item, changes) for key, item in value.items()}
    if isinstance(value, msgspec.Struct):
        return type(value)(**{name: _replaced(item, changes) for name, item in msgspec.structs.asdict(value).items()})
    return value


def _with_distinct_ids(cells: list[Cell]) -> Iterator[Cell]:
    taken: set[str] = set()
    for cell in cells:
        if cell.id in taken:
            cell = next(other for name in numbered(cell.name) if (other := _renamed(cell, name)).id not in taken)
        taken.add(cell.id)
        yield cell


def numbered(name: str) -> Iterator[str]:
    """A name and then its stand-ins, for tests that differed only in what is now hidden."""
    yield name
    is_parametrised = MASK in name and name.endswith("]")  # it has to stay an id that pytest can select
    for number in itertools.count(2):
        yield f"{name[:-1]}-{number}]" if is_parametrised else f"{name} ({number})"


def _renamed(cell: Cell, name: str) -> Cell:
    return msgspec.structs.replace(cell, name=name, id=f"{cell.suite}/{name}/{cell.dtype}/{cell.phase}")
