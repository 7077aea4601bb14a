"""A summary for a README."""

from collections.abc import Iterable, Sequence

from pytest_amdgpu.report.site.columns import Column, Standing, workload_rows
from pytest_amdgpu.report.site.gaps import FALLBACK
from pytest_amdgpu.report.text import markdown_text
from pytest_amdgpu.report.wording import STATUS_LOOKS, count_verdicts

_GAPS_SHOWN = 2


def render(columns: Sequence[Column], title: str) -> str:
    verdicts = count_verdicts(verdict for column in columns for verdict in column.totals)
    labels = [STATUS_LOOKS[verdict].label for verdict in verdicts]
    lines = [
        f"## {markdown_text(title)}",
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


def _name(column: Column) -> str:
    return ", ".join([f"{column.environment.backend} on {column.environment.device_name}", *column.facts])


def _overview_row(column: Column, verdicts: Iterable[str]) -> list[str]:
    counts = [len(column.results), *(column.totals.get(verdict, 0) for verdict in verdicts), column.fallback_count]
    return [_name(column), column.label, column.date, *(f"{count:,}" for count in counts)]


def _standing(standing: Standing | None) -> str:
    if standing is None:
        return "not tested"
    gaps = [f"{gap.text} on the CPU" if gap.verdict == FALLBACK else gap.text for gap in standing.gaps]
    more = [f"{len(gaps) - _GAPS_SHOWN} more"] if len(gaps) > _GAPS_SHOWN else []
    look = STATUS_LOOKS[standing.kind.verdict]
    return ": ".join(filter(None, [f"{look.symbol} {look.label}", "; ".join([*gaps[:_GAPS_SHOWN], *more])]))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in (headings, *rows))
    return [head, "|---" * len(headings) + "|", *body]
