"""Turns templates, scripts and stylesheets into one page that makes no outside request."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from pytest_amdgpu.report.text import counted
from pytest_amdgpu.report.wording import FAILING_VERDICTS, RUNS_THROUGH, STATUS_LOOKS
from pytest_amdgpu.results.spellings import DTYPE_WORDS, MODULE_OPS, PHASE_WORDS

# A page's scripts are joined in order into one module, so each may use what those before it declare.
_SHARED_SCRIPTS = (
    "dom.js",
    "data.js",
    "state.js",
    "search.js",
    "near_misses.js",
    "controls.js",
    "marks.js",
    "grid_parts.js",
    "values.js",
    "charts.js",
    "details.js",
    "findings.js",
)
_SHARED_STYLESHEETS = ("page.css", "marks.css", "tables.css", "charts.css", "details.css", "findings.css")


def render_page(
    template: str,
    scripts: Sequence[str],
    data: dict[str, Any],
    *,
    stylesheets: Sequence[str] = (),
    loads_scripts: bool = False,
    **context: Any,
) -> str:
    """The page, to be saved as UTF-8. `data` is for its scripts, and `context` for its template."""
    script = "\n".join(map(_read_template, (*_SHARED_SCRIPTS, *scripts)))
    style = "\n".join(map(_read_template, (*_SHARED_STYLESHEETS, *stylesheets)))
    looks = {name: look._asdict() for name, look in STATUS_LOOKS.items()}
    verdicts = {"looks": looks, "failing": sorted(FAILING_VERDICTS), "runs_through": sorted(RUNS_THROUGH)}
    spellings = {"dtypes": DTYPE_WORDS, "phases": PHASE_WORDS, "modules": MODULE_OPS}
    page = render_template(
        template,
        looks=STATUS_LOOKS,
        data={**verdicts, "spellings": spellings, **data},
        policy=_content_security_policy(script, style, loads_scripts),
        script=script,
        style=style,
        **context,
    )
    # Driver text can hold NUL, which HTML forbids, and lone surrogates, which UTF-8 cannot encode.
    return re.sub(r"[\x00\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", page)


def render_template(name: str, **context: Any) -> str:
    return _templates().get_template(name).render(context)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(counted=counted, thousands="{:,}".format)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates


def _read_template(name: str) -> str:
    return (resources.files("pytest_amdgpu.report") / "templates" / name).read_text(encoding="utf-8")


def _content_security_policy(script: str, style: str, loads_scripts: bool) -> str:
    # Browsers differ on whether 'self' covers the files beside a page that was opened from a folder.
    beside = " 'self' file:" if loads_scripts else ""
    return (
        f"default-src 'none'; script-src {_hash_source(script)}{beside}; style-src {_hash_source(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
