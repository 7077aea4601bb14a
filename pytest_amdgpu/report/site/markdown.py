"""A summary for a README."""

from collections.abc import Iterable, Sequence

from pytest_amdgpu.report.finding_text import sections
from pytest_amdgpu.report.headline import ops_in_words
from pytest_amdgpu.report.site.columns import Column, Standing, workload_rows
from pytest_amdgpu.report.site.gaps import FALLBACK
from pytest_amdgpu.report.text import markdown_text, markdown_with_code
from pytest_amdgpu.report.wording import STATUS_LOOKS, count_verdicts

_GAPS_SHOWN, _FINDINGS_SHOWN = 2, 5


def render(columns: Sequence[Column], title: str) -> str:
    """Returns matrix.md: each device's findings, the totals, and which models run."""
    verdicts = count_verdicts(verdict for column in columns for verdict in column.totals)
    labels = [STATUS_LOOKS[verdict].label for verdict in verdicts]
    lines = [
        f"## {markdown_text(title)}",
        *(line for column in columns for line in _findings(column)),
        "",
        "### Totals",
        "",
        "A cell is one op or workload, in one dtype and one phase. Each count is out of its row's cells.",
        "",
        *_table(
            ["Environment", "Evidence", "Date", "Cells", *labels, "with CPU fallback"],
            (_overview_row(column, verdicts) for column in columns),
        ),
    ]
    if rows := workload_rows(columns):
        headings = ["Workload", "Dtype", *(f"{_name(column)} ({column.label})" for column in columns)]
        body = ([*row, *(_standing(column.standings.get(row)) for column in columns)] for row in rows)
        lines += ["", "### Which models run", "", *_table(headings, body)]
    return "\n".join(lines) + "\n"


def _findings(column: Column) -> list[str]:
    lines = ["", f"### {markdown_text(f'{_name(column)} ({column.label})')}"]
    for text in filter(None, [*column.caveats, column.headline, ops_in_words(column.levels)]):
        lines += ["", markdown_text(text)]
    for heading, group in sections([finding for _, finding in column.findings]).items():
        rows = ([x.severity, x.title, f"{len(x.cells):,}", _Advice(x.advice)] for x in group[:_FINDINGS_SHOWN])
        lines += ["", *_table(["Severity", heading, "Cells", "What to do"], rows)]
        if len(group) > _FINDINGS_SHOWN:
            lines += ["", f"And {len(group) - _FINDINGS_SHOWN:,} more."]
    return lines


def _name(column: Column) -> str:
    return ", ".join([f"{column.environment.backend} on {column.environment.device_name}", *column.facts])


def _overview_row(column: Column, verdicts: Iterable[str]) -> list[str]:
    counts = [len(column.results), *(column.totals.get(verdict, 0) for verdict in verdicts), column.fallback_count]
    return [_name(column), column.label, column.date, *(f"{count:,}" for count in counts)]


def _standing(standing: Standing | None) -> str:
    if standing is None:
        return "not tested"
    unsolved = [gap for gap in standing.gaps if gap.verdict == FALLBACK or not standing.changes]
    gaps = [f"{gap.text} on the CPU" if gap.verdict == FALLBACK else gap.text for gap in unsolved]
    more = [f"{len(gaps) - _GAPS_SHOWN} more"] if len(gaps) > _GAPS_SHOWN else []
    reasons = " ".join([*standing.changes, "; ".join([*gaps[:_GAPS_SHOWN], *more])]).strip()
    text = ": ".join(filter(None, [f"{STATUS_LOOKS[standing.kind.verdict].symbol} {standing.words}", reasons]))
    return _Advice(text) if standing.changes else text


class _Advice(str):
    """Text of ours, whose backticks mark code. A driver's are only backticks."""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    def escaped(text: str) -> str:
        return markdown_with_code(text) if isinstance(text, _Advice) else markdown_text(text)

    head, *body = (f"| {' | '.join(map(escaped, row))} |" for row in (headings, *rows))
    return [head, "|---" * len(headings) + "|", *body]
