"""What a fault is called."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_amdgpu.base.dtypes import TESTED
from pytest_amdgpu.results import triggers
from pytest_amdgpu.results.causes import BY_CODE, OPEN_ENDED, Cause
from pytest_amdgpu.results.findings import kernels
from pytest_amdgpu.results.findings.severity import slight_error
from pytest_amdgpu.results.findings.symptoms import FALLBACK, MISSING, WRONG, Fault

_LONGEST_QUOTE = 90
_LONGEST_ID = 40
_ABBREVIATIONS = {"_scaled_dot_product": "sdpa", "scaled_dot_product": "sdpa", "_attention": "", "backward": "bwd"}
_EXCEPTION = re.compile(r"^(RuntimeError|NotImplementedError|AcceleratorError):( |$)")
_UNEXPLAINED = "for some inputs"
_UNWORDED = (WRONG, MISSING, FALLBACK)
_VERBS = {
    "crash": "crashes the process",
    "hang": "hangs",
    "leak": "leaks memory",
    "slow": "far too slow",
    FALLBACK: "runs on the CPU",
}


def fault_id(fault: Fault) -> str:
    """The same for one fault in any run, whichever dtypes and depth it had. It needs no quoting in a shell."""
    if fault.scope == "known" or fault.title:
        return _slug(fault.site, _LONGEST_ID)
    # Several messages may each be shared by many kernels.
    said = _digest(fault.symptoms[0].words) if fault.scope == "shared" and fault.nature not in _UNWORDED else ""
    theme = _slug(fault.theme, _LONGEST_ID // 3 + 2) if fault.theme else ""
    rest = "-".join(filter(None, [fault.nature, theme, said]))
    return f"{_slug(fault.site, _LONGEST_ID - len(rest) - 1)}-{rest}"


def _slug(name: str, longest: int) -> str:
    """A name that has to be cut or changed gets a digest, so that it stays apart from others."""
    short = kernels.short_name(name)
    for word, abbreviation in _ABBREVIATIONS.items():
        if len(short) > longest:
            short = short.replace(word, abbreviation)
    if len(short) <= longest and re.fullmatch(r"\w[\w.-]*", short, re.ASCII):
        return short
    plain = re.sub(r"[^\w.-]+", "-", short.rpartition("::")[2], flags=re.ASCII).strip("-")
    return f"{plain[: max(longest - 7, 0)].rstrip('-')}-{_digest(name)}".lstrip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:6]


def listed(names: Sequence[str], shown: int = 3) -> str:
    """Joins names as in a sentence, and counts those that are too many to show."""
    if len(names) > shown + 1:
        return f"{', '.join(names[:shown])} and {len(names) - shown:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def dtypes_in_order(dtypes: Iterable[str]) -> list[str]:
    """Sorts dtypes as the reports show them, without repeats or `any`."""
    present = set(dtypes) - {"any"}
    return [dtype for dtype in TESTED if dtype in present] + sorted(present - set(TESTED))


def title(fault: Fault, only_in: Sequence[str]) -> str:
    """Words a fault in one line: where it is, what goes wrong, and when.

    `only_in` has its dtypes, if it spares others.
    """
    if fault.title:
        return fault.title
    what, when = _what(fault), trigger_words(fault)
    dtypes = f"in {listed(only_in)}" if only_in else ""
    if fault.nature == "error":  # the quotation is long, so it goes last
        conditions = " ".join(filter(None, [when, dtypes]))
        return f"{_subject(fault)}: {conditions}{', ' if conditions else ''}{what}"
    # Where the cases don't show what is refused, the backend's message mostly does.
    said = quotation(fault.symptoms[0].words) if (fault.nature, when) == (MISSING, _UNEXPLAINED) else ""
    return " ".join(filter(None, [f"{_subject(fault)}:", what, when, dtypes, said and f'("{said}")']))


def trigger_words(fault: Fault) -> str:
    """Words the inputs that set a fault off, to follow what goes wrong."""
    if fault.nature == FALLBACK:
        return ""
    symptoms = [symptom for symptom in fault.symptoms if symptom.theme == fault.theme]
    if fault.theme != triggers.ORDINARY:
        return triggers.in_words(trigger for symptom in symptoms for trigger in symptom.triggers)
    # What the op's own samples point to is surer than the kinds that inherit it.
    explained = Counter(p.trigger for s in symptoms for p in s.problems if p.trigger for _ in range(p.count))
    if explained and (name := explained.most_common(1)[0][0]):
        return triggers.trigger_of("", "", name).words
    if any(symptom.is_broad or not symptom.cell.traits.is_catalogue for symptom in symptoms):
        return ""
    phrases = Counter(trigger.words for symptom in symptoms for trigger in symptom.triggers)
    telling = sorted(phrases, key=lambda phrase: (-phrases[phrase], -len(phrase)))
    return telling[0] if "" not in phrases and len(phrases) <= 2 else _UNEXPLAINED


def _subject(fault: Fault) -> str:
    if fault.scope == "kernel" and (fault.nature == FALLBACK or not fault.symptoms[0].cell.traits.is_catalogue):
        return fault.site if fault.nature == FALLBACK else kernels.stem(fault.site)
    if fault.scope == "shared" and fault.nature == FALLBACK and fault.kernels:
        return listed(sorted(fault.kernels))
    names = {kernels.short_name(symptom.cell.name) for symptom in fault.symptoms}
    if fault.scope == "workload":
        return fault.site
    if fault.scope == "kernel" and (own := [name for name in names if kernels.is_own(fault.site, name)]):
        return own[0] if len(own) == 1 else kernels.stem(fault.site)
    return listed(sorted(names, key=lambda name: (name.startswith("_"), name.lower())))


def _what(fault: Fault) -> str:
    is_gradient = all(symptom.cell.phase == "backward" for symptom in fault.symptoms)
    if fault.nature == WRONG:
        codes = Counter(problem.code for symptom in fault.symptoms for problem in symptom.problems)
        cause = BY_CODE.get(codes.most_common(1)[0][0], Cause.WRONG_VALUES)
        if cause is Cause.PREDICTED:
            how = quotation(fault.symptoms[0].problems[0].cause)
            return f"predicted to go wrong silently ({how.partition(': ')[2] or how})"
        if cause in OPEN_ENDED:
            return f'fails with "{quotation(fault.symptoms[0].problems[0].cause)}"'
        if cause in (Cause.WRONG_VALUES, Cause.WRONG_OP) or (cause, fault.theme) == (Cause.WRONG_NON_FINITE, "values"):
            what = "wrong gradients" if is_gradient else "wrong values"
            return f"slightly {what} (off by {error:.1g})" if (error := slight_error(fault)) else what
        return f"{cause.value[0].lower()}{cause.value[1:].rstrip('.')}{' in backward' if is_gradient else ''}"
    backward = "backward " if is_gradient and fault.nature != FALLBACK else ""
    if fault.nature == MISSING:
        return f"{backward}not supported"
    if fault.nature == "error":
        said = Counter(filter(None, (quotation(symptom.words) for symptom in fault.symptoms)))
        return f'{backward}raises "{said.most_common(1)[0][0]}"' if said else f"{backward}raises, with no message"
    return backward + _VERBS.get(fault.nature, fault.nature)


def quotation(words: str) -> str:
    """A backend's message, cut to fit in a title."""
    text = _EXCEPTION.sub("", words).strip().rstrip(".")
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE].rsplit(' ', 1)[0]}…"
