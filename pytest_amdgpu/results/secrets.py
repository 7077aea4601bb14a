"""Finds credentials in a text, and masks them. Every text that is stored or shown passes through here.

A secret is known by the name before it, by its place in a URL, by its form, or because it is the value of a
secret-looking variable or argument of this process. All get one mask, so a baseline outlives a token.
"""

import enum
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from urllib.parse import quote, unquote

from pytest_amdgpu.base.dtypes import KNOWN


class Secrecy(enum.Enum):
    """How strongly a name suggests that its value is a credential."""

    NONE = enum.auto()
    IF_RANDOM = enum.auto()
    """Such as `key` or `token`: it names a secret only if its value looks like one."""
    CERTAIN = enum.auto()


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CERTAIN = re.compile(
    r".*(password|passwd|passphrase|secret|credential|authorization|cookie|webhook|connection_?string)s?"
    r"|(.*_)?(access_?key_?id|secret_key_base|webhook_url)|.+_(pwd|pat)|(.*_)?(db|smtp|mail|ftp|proxy|user|admin)_pass"
)
_ISSUERS = (
    "api|auth|access|secret|private|bearer|refresh|session|security|client|account|license|signing|encryption|sas|bot"
    "|subscription|hf|hub|huggingface|face|wandb|comet|neptune|mlflow|kaggle|openai|anthropic|github|gh|gitlab|slack"
    "|aws|azure|ngc|pypi"
)
_ISSUED = re.compile(rf"(.*_)?(o?(?:{_ISSUERS})_?(key|token)|api_?keys)")
_OF_A_VOCABULARY = re.compile(
    r"(.*_)?(pad|padding|[be]os|eo[dt]|unk|sep|cls|mask|start|end|stop|special|image|video|audio|class|per|max|next)_token"
)
_AMBIGUOUS = re.compile(r"(.*_)?(key|token|auth|pass|pwd|sig|signature)")
# In a variable such as API_KEY_PROD the telling word need not come last, unless what follows says what else it holds.
_WITHIN_A_VARIABLE = re.compile(r"(.*_)?(password|secret|api_key|token)_(?!.*(file|path|dir|name|id|url|env|type)$).*")
_ORDINARY_PART = re.compile(
    r"[A-Z]?[a-z]{1,15}([A-Z][a-z]{1,15})*(\d{1,3}([a-z]|x\d)?)?|[A-Z]{1,12}"
    r"|\d{0,5}([a-zE]\d{0,3})?|\d+(x\d+)+|0x[\da-f]{1,12}"
)


@lru_cache(maxsize=4096)
def secrecy_of(name: str) -> Secrecy:
    """Judges the name of a variable, an option or a field by its last words: `pad_token_id` is an id."""
    words = "_".join(_WORD.findall(name)).lower()
    if _OF_A_VOCABULARY.fullmatch(words) or name.startswith(("--no-", "--no_")) or name == "PWD":
        return Secrecy.NONE
    is_outside_code = name.isupper() or name in ("--token", "--auth")
    if _CERTAIN.fullmatch(words) or _ISSUED.fullmatch(words):
        return Secrecy.CERTAIN
    if is_outside_code and words.rpartition("_")[2] in ("token", "auth"):
        return Secrecy.CERTAIN
    if _AMBIGUOUS.fullmatch(words) or (name.isupper() and _WITHIN_A_VARIABLE.fullmatch(words)):
        return Secrecy.IF_RANDOM
    return Secrecy.NONE


def is_ordinary(value: str) -> bool:
    """Whether it is made of words and small numbers, as `layer1.weight`, `float16` and `2x4x8` are."""
    return all(_ORDINARY_PART.fullmatch(part) for part in re.split(r"[\W_]+", value))


def looks_random(value: str) -> bool:
    """Whether a value looks like a generated token, and not like a word or a module's path."""
    if not re.fullmatch(r"[\w+/.~:%-]{6,}={0,2}", value, re.ASCII) or is_ordinary(value):
        return False
    if "." in value and max(map(len, re.split(r"[._]", value))) < 16:  # a module's path
        return False
    return len(value) >= 20 or bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value))


MASK = "<secret>"
Span = tuple[int, int]

_SHORTEST_VALUE, _SHORTEST_FRAGMENT = 6, 8
"""Anything shorter would also match by chance, so it is masked only next to its name."""
_SIGNS = (
    "key",
    "token",
    "pass",
    "pwd",
    "secret",
    "credential",
    "auth",
    "cookie",
    "webhook",
    "sig",
    "pat",
    "connection",
)
"""Every secret name has one of these, so most texts are spared the pattern below."""
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>(?:(?i:api|access|secret)\ )?[\w.-]{3,80})(?![\w.-])(?:
        \\?["']?\]?(?P<sign>(?::\ str)?\ *==?\ *|\ *:(?!:)\ *)   # name=X, 'name': X, environ["NAME"] = X
        |\\?["'](?P<comma>,\s*)(?=b?\\?["'])                     # ['--name', 'X']
        |(?P<space>[ \t]+)(?!--)                                 # --name X
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""[bru]?(?P<quote>\\?["'])(?:SCHEME)?(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\\\n]))*)  # its end may be cut off
    |[(\[](?P<several>["'][^)\]\n]*)
    |(?:SCHEME)?(?P<bare>(?:(?![,;&][\w.-]+=|\\[nr"'])[^\s"'`])+)
    """.replace("SCHEME", r"(?i:Bearer|Basic|Token)\ "),
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    r"(?i)none|null|true|false|yes|no|on|off|\d?|\W+|<[a-z_ .-]+(>.*)?|\$?\{.*|\$[a-z_]+|%s|bearer|basic|str"
)
_EXPRESSION = re.compile(r"[a-z_][\w.]*[(\[].*|(args|self|cfg|config|opts?|settings)\.[\w.]+")
_COMMON_PASSWORDS = frozenset({"password", "secret", "default", "testing", "pytorch", "python", *KNOWN})

_USER_INFO = re.compile(
    r"://(?:(?P<whole>[^\s/\"'<>]+|\w+:(?!\d+/)[\w/+=]+)@|[\w.-]+:(?P<cut>(?!\d+\b)[^\s/\"'<>@]+)\Z)"
)
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|api_org|gh[pousr]|gsk|r8|npm|[sr]k_live)_(?P<plain>[A-Za-z0-9]{8,})"
    r"|(?:(?:github_pat|wandb_v1)_|(?:sk|glpat|nvapi|xai|xox[abeprs]|pypi(?=-Ag))-|AIza|ya29\.)(?P<dashed>[\w-]{8,}))"
    r"(?P<cut>(?:\.\.\.|…)[\w-]*)?"
)
_MAY_BE_A_NAME = re.compile(r"hf_|npm_|xai-|sk-(?!proj-|ant-)")
_SHORTEST_TOKEN = 20
_SHORTEST_CUT_TEXT = 80
_FORMS = [
    (sign, re.compile(pattern))
    for sign, pattern in (
        ("IA", r"\b(A[KS]IA[A-Z0-9]{16})\b"),
        ("eyJ", r"\b(eyJ[\w-]{10,}(?:\.[\w-]+){1,2})"),
        ("earer ", r"\b[Bb]earer ((?![a-z]+\b(?![\w~+/=-]))[\w.~+/=-]{6,})"),
        ("PRIVATE KEY", r"-----BEGIN [A-Z ]*PRIVATE KEY-----((?:\s|\\n)*[\w+/=](?:[\w+/=\s]|\\n)*)"),
        ("hooks", r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"),
        ("Cookie: ", r"\bCookie: (\w[^\s=]*=[^\n\"'\\]+)"),
        ("/bot", r"/bot(\d{6,}:[\w-]+)"),
    )
]

_program_arguments: list[str] = []
_noted_values: set[str] = set()


def note_arguments(arguments: Iterable[str]) -> None:
    """Has the secrets among a checked program's arguments masked wherever they appear, like those of `sys.argv`."""
    _program_arguments[:] = arguments


def masked_arguments() -> str:
    """The checked program's arguments; "" if there are none."""
    return masked(repr(_program_arguments)) if _program_arguments else ""


def note_values(values: Iterable[str]) -> None:
    """Has these masked wherever they appear from now on."""
    _noted_values.update(values)


def known_secrets() -> frozenset[str]:
    """Returns the credentials that this process has, or has come across."""
    return process_secrets() | _noted_values


def process_secrets() -> frozenset[str]:
    """The values of this process's secret variables and arguments. A test or a program may set one at any time."""
    return _secrets_among(tuple(os.environ.items()), (*sys.argv, "--", *_program_arguments))


def masked(text: str, known: Iterable[str] | None = None) -> str:
    """Replaces each credential in a text with a mask.

    `known` has the values to mask even where nothing shows them to be secret; by default, `known_secrets()`.
    """
    return with_masks(text, secret_spans(text, known_secrets() if known is None else known))


def with_masks(text: str, spans: Iterable[Span]) -> str:
    """Replaces the given spans of a text with masks, one for any that overlap."""
    parts: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def secret_spans(text: str, known: Iterable[str]) -> list[Span]:
    """Where the secrets are. They may overlap."""
    if len(text) < _SHORTEST_VALUE:
        return []
    spans = list(_evident(text))
    values = {*known, *_random_ones(text, spans)}
    return spans + [span for value in values for span in _occurrences(value, text)]


def secrets_in(text: str) -> set[str]:
    """The values that this text shows to be secret, and that another may hold without their names."""
    return _random_ones(text, _evident(text))


def is_secret(name: str, value: str) -> bool:
    return _is_secret(secrecy_of(name), value)


def _is_secret(secrecy: Secrecy, value: str) -> bool:
    if secrecy is Secrecy.IF_RANDOM:
        return looks_random(value)
    return secrecy is Secrecy.CERTAIN and not _PLACEHOLDER.fullmatch(value)


def _random_ones(text: str, spans: Iterable[Span]) -> set[str]:
    return {text[start:end] for start, end in spans if looks_random(text[start:end])}


def _evident(text: str) -> Iterator[Span]:
    lowered = text.lower()
    if any(sign in lowered for sign in _SIGNS):
        yield from filter(None, map(_value_after, _NAME.finditer(text)))
    for match in _USER_INFO.finditer(text):
        if match["cut"] or ":" in match["whole"] or looks_random(match["whole"]):  # ssh://git@host has none
            yield match.span("cut" if match["cut"] else "whole")
    for match in _TOKEN.finditer(text):
        body = match["plain"] or match["dashed"]
        is_cut = match["cut"] or (match.end() == len(text) >= _SHORTEST_CUT_TEXT)
        if (len(body) >= _SHORTEST_TOKEN or is_cut) and not (_MAY_BE_A_NAME.match(match[0]) and is_ordinary(body)):
            yield match.span()
    for sign, form in _FORMS:
        if sign in text:
            yield from (match.span(1) for match in form.finditer(text))


def _value_after(named: re.Match[str]) -> Span | None:
    text, name = named.string, named["name"]
    is_option, secrecy = name.startswith("-"), secrecy_of(name)
    if secrecy is Secrecy.NONE or not (match := _VALUE.match(text, named.end())):
        return None
    part = next(part for part in ("quoted", "several", "bare") if match[part] is not None)
    start, value = match.start(part), match[part]
    if part == "bare":
        if not is_option and _EXPRESSION.fullmatch(value.rstrip(",)")):
            return None
        value = value.rstrip(".,;:)]}>")
        if _may_be_prose_or_code(named, value, text[start + len(value) : start + len(value) + 2]):
            secrecy = Secrecy.IF_RANDOM
    elif not is_option and not named["sign"]:  # a list of names, or a sentence that quotes one
        secrecy = Secrecy.IF_RANDOM
    if secrecy is Secrecy.IF_RANDOM and text.endswith(("?", "&"), 0, named.start()) and len(value) >= _SHORTEST_VALUE:
        secrecy = Secrecy.CERTAIN  # in a URL's query
    is_usage = value.isidentifier() and value.lower() == name.lstrip("-").replace("-", "_").lower()  # --key KEY
    return (start, start + len(value)) if _is_secret(secrecy, value) and not is_usage else None


def _may_be_prose_or_code(named: re.Match[str], value: str, following: str) -> bool:
    """As in "pass --api-key to log in", "the password was wrong" and `login(password=given)`."""
    if named["space"] and not named["name"].startswith("-"):
        return True
    if not re.fullmatch(r"[A-Za-z][a-z_.]*", value):
        return False
    if named["sign"] == "=":
        return following.startswith((")", ","))
    return "=" in (named["sign"] or "") or bool(re.match(r" [a-z]", following))


@lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...], arguments: tuple[str, ...]) -> frozenset[str]:
    pairs = list(variables)
    for argument, following in zip(arguments, (*arguments[1:], ""), strict=True):
        name, equals, value = argument.partition("=")
        if equals:
            pairs.append((name, value.strip("\"'")))
        elif name.startswith("-") and not following.startswith("--"):
            pairs.append((name, following))
    values = {value.strip() for name, value in pairs if is_secret(name, value)}
    for text in (*(value for _, value in variables), *arguments):  # such as a URL, or a configuration in JSON
        values |= _evident_values(text)
    values = {value for value in values if value.lower() not in _COMMON_PASSWORDS and not os.path.exists(value)}
    return frozenset(form for value in values if len(value) >= _SHORTEST_VALUE for form in _spellings(value))


@lru_cache(maxsize=1024)
def _evident_values(text: str) -> frozenset[str]:
    """Cached, since pytest changes one variable for each test, and the others stay."""
    found = [text[start:end] for start, end in _evident(text)]
    return frozenset([*found, *(unquote(value.rpartition(":")[2]) for value in found)])


def _spellings(value: str) -> set[str]:
    return {value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe="", errors="replace")}


def _occurrences(value: str, text: str) -> Iterator[Span]:
    """Also of its beginning or its end alone, which is what a shortened text has."""
    head, tail = value[:_SHORTEST_FRAGMENT], value[-_SHORTEST_FRAGMENT:]
    if head not in text and tail not in text:
        return
    whole = re.escape(value)
    if is_ordinary(value):  # a password such as `sunshine` is not in a longer word
        whole = rf"(?<![A-Za-z]){whole}(?![A-Za-z])"
    yield from (match.span() for match in re.finditer(whole, text))
    for match in re.finditer(re.escape(head), text):
        start = end = match.start()
        while end - start < len(value) and text[end : end + 1] == value[end - start]:
            end += 1
        if not is_ordinary(text[start:end]):
            yield start, end
    for match in re.finditer(re.escape(tail), text):
        start = end = match.end()
        while start and end - start < len(value) and text[start - 1] == value[start - end - 1]:
            start -= 1
        if not is_ordinary(text[start:end]):
            yield start, end
