"""Tells a credential's name and value from those of the keys and tokens that every transformer has."""

import enum
import re
from functools import lru_cache


class Secrecy(enum.Enum):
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
    if not re.fullmatch(r"[\w+/.~:%-]{6,}={0,2}", value, re.ASCII) or is_ordinary(value):
        return False
    if "." in value and max(map(len, re.split(r"[._]", value))) < 16:  # a module's path
        return False
    return len(value) >= 20 or bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value))
