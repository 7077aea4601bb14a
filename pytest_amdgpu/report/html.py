"""matrix.html: one page that needs no other file and makes no request."""

import base64
import hashlib
import re
from importlib import resources

import jinja2

from pytest_amdgpu.matrix.document import Matrix
from pytest_amdgpu.matrix.summary import CAVEATS, count_statuses, findings
from pytest_amdgpu.report.html_data import STATUS_LOOKS, finding_key, page_data
from pytest_amdgpu.report.html_suites import summarise_suites

# Joined in this order into one module, so each may use what those before it declare.
SCRIPTS = (
    "dom.js",
    "data.js",
    "state.js",
    "search.js",
    "filters.js",
    "marks.js",
    "grid.js",
    "values.js",
    "charts.js",
    "cell_table.js",
    "suite_fallback.js",
    "suite_fp16.js",
    "suite_memory.js",
    "suite_throughput.js",
    "suite_export.js",
    "suites.js",
    "details.js",
    "main.js",
)
STYLESHEETS = ("page.css", "marks.css", "tables.css", "charts.css", "details.css")


def render(matrix: Matrix) -> str:
    """The page, to be saved as UTF-8."""
    script = "\n".join(map(_read_template, SCRIPTS))
    style = "\n".join(map(_read_template, STYLESHEETS))
    found = findings(matrix.cells)
    suites = summarise_suites(matrix.cells)
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(counted=_counted, thousands="{:,}".format, finding_key=finding_key)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = templates.get_template("matrix.html.j2").render(
        matrix=matrix,
        caveat=CAVEATS.get(matrix.evidence),
        totals=count_statuses(matrix.cells),
        op_count=len({cell.name for cell in matrix.cells if cell.suite == "ops"}),
        fallback_count=sum(cell.placement == "fallback" for cell in matrix.cells),
        unknown_placement_count=sum(cell.placement == "unknown" and cell.status == "pass" for cell in matrix.cells),
        findings=found,
        suites=suites,
        looks=STATUS_LOOKS,
        data=page_data(matrix, found, suites),
        policy=_content_security_policy(script, style),
        script=script,
        style=style,
    )
    # Driver text can hold NUL, which HTML forbids, and lone surrogates, which UTF-8 cannot encode.
    return re.sub(r"[\x00\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", page)


def _read_template(name: str) -> str:
    return (resources.files("pytest_amdgpu.report") / "templates" / name).read_text(encoding="utf-8")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _content_security_policy(script: str, style: str) -> str:
    return (
        f"default-src 'none'; script-src {_hash_source(script)}; style-src {_hash_source(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
