"""Turns templates, scripts and stylesheets into one page that makes no outside request."""

import base64
import hashlib
import re
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from pytest_amdgpu.report.text import counted
from pytest_amdgpu.report.wording import FAILING_VERDICTS, STATUS_LOOKS
from pytest_amdgpu.results.findings.severity import MEANINGS
from pytest_amdgpu.results.spellings import DTYPE_WORDS, MODULE_OPS, PHASE_WORDS
from pytest_amdgpu.results.support import RUNS_THROUGH, SAYS_NOTHING

# A page's scripts are joined in order into one module, so each may use what those before it declare.
_SCRIPTS = (
    *("dom.js", "data.js", "state.js", "columns.js", "search.js", "near_misses.js", "controls.js", "marks.js"),
    *("values.js", "charts.js", "tables.js", "grid.js", "details.js", "loading.js", "findings.js", "summary.js"),
    *("cell_table.js", "suite_fallback.js", "suite_fp16.js", "suite_memory.js", "suite_throughput.js"),
    *("suite_export.js", "suites.js", "models.js", "trend.js", "main.js"),
)
_STYLESHEETS = ("page.css", "marks.css", "tables.css", "charts.css", "details.css", "findings.css", "views.css")


def render_page(data: dict[str, Any], *, is_site: bool, **context: Any) -> str:
    """The page, to be saved as UTF-8. `data` is for its scripts, and `context` for its template."""
    script, style = ("\n".join(map(_read_template, names)) for names in (_SCRIPTS, _STYLESHEETS))
    vocabulary = {
        "looks": {name: look._asdict() for name, look in STATUS_LOOKS.items()},
        "failing": sorted(FAILING_VERDICTS),
        "runs_through": sorted(RUNS_THROUGH),
        "says_nothing": sorted(SAYS_NOTHING),
        "severities": MEANINGS,
        "spellings": {"dtypes": DTYPE_WORDS, "phases": PHASE_WORDS, "modules": MODULE_OPS},
    }
    page = render_template(
        "page.html.j2",
        looks=STATUS_LOOKS,
        data=vocabulary | data,
        policy=_content_security_policy(script, style, loads_scripts=is_site),
        script=script,
        style=style,
        is_site=is_site,
        **context,
    )
    # Driver text can hold NUL, which HTML forbids, and lone surrogates, which UTF-8 cannot encode.
    return re.sub(r"[\x00\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", page)


def render_template(name: str, **context: Any) -> str:
    """Fills in one of the shipped Jinja templates."""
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
