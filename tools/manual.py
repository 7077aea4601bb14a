"""MkDocs hooks for the manual. They generate its reference from the code, and need no torch.

A page asks for a generated part with a comment such as `<!-- generated: options -->`. Links are written so that they
work in a clone, and are turned here into links within the site.
"""

import io
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import pytest_amdgpu
from pytest_amdgpu import cli, options
from pytest_amdgpu.doctor.findings import MEANINGS
from pytest_amdgpu.markers import MARKERS
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES

_CHECKOUT = Path(__file__).parents[1]
_ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
_RELATIVE_LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)")
_LOG = logging.getLogger("mkdocs.hooks.manual")  # a warning here fails the strict build


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _help_of(command: str) -> str:
    with redirect_stdout(io.StringIO()) as output, mock.patch.dict(os.environ, COLUMNS="100", NO_COLOR="1"):
        if cli.main([command, "--help"]):
            _LOG.warning("`pytest-amdgpu %s --help` failed.", command)
    return output.getvalue()


def _commands() -> str:
    return "\n".join(f"### {name}\n\n```text\n{_help_of(name)}```\n" for name in cli._COMMANDS)


def _options() -> str:
    described = sorted(options.described(key.removeprefix("amd_")) for key in options._KEYS)
    rows = ((f"`{flag}={value}`" if value else f"`{flag}`", text) for flag, value, text in described)
    return _table(("Option", "Effect"), rows)


def _api() -> str:
    """mkdocstrings expands these lines from the source, without importing it."""
    return "\n\n".join(f"::: pytest_amdgpu.{name}" for name in pytest_amdgpu.__all__)


def _markers() -> str:
    parts = (f"{name}{text}".split(": ", 1) for name, text in MARKERS.items())
    return _table(("Marker", "Effect"), ((f"`{signature}`", effect) for signature, effect in parts))


def _doctor_findings() -> str:
    return _table(("Id", "Meaning"), ((f"`{name}`", meaning) for name, meaning in MEANINGS.items()))


def _known_issues() -> str:
    rows = (
        (f"`{issue.id}`", issue.summary + (f" [Report]({issue.link})" if issue.link else ""), issue.fixed_in)
        for issue in KNOWN_ISSUES.values()
    )
    return _table(("Id", "Issue", "Probably fixed in torch"), rows)


def _causes() -> str:
    return _table(("Code", "Meaning"), ((f"`{cause.code}`", cause.value) for cause in Cause))


_GENERATORS: dict[str, Callable[[], str]] = {
    "commands": _commands,
    "options": _options,
    "api": _api,
    "markers": _markers,
    "doctor findings": _doctor_findings,
    "known issues": _known_issues,
    "causes": _causes,
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages that live in the repository's root."""
    for source, page in _ROOT_PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(_CHECKOUT / source)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Fills in a page's generated parts, and points its links at the site or at the repository."""
    here = page.file.src_uri
    folder = "" if here in _ROOT_PAGES.values() else posixpath.dirname(f"docs/{here}")

    def relink(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link["path"]))
        text, anchor = link["text"], link["anchor"] or ""
        if target in _ROOT_PAGES or target.startswith("docs/"):  # MkDocs checks these itself
            in_site = _ROOT_PAGES.get(target, target.removeprefix("docs/"))
            return f"[{text}]({posixpath.relpath(in_site, posixpath.dirname(here) or '.')}{anchor})"
        if not _exists(target, anchor):
            _LOG.warning("%s links to %s%s, which is not in the repository.", here, target, anchor)
        return f"[{text}]({config.repo_url}/blob/main/{target}{anchor})" if config.repo_url else f"{text} (`{target}`)"

    linked = _RELATIVE_LINK.sub(relink, markdown)
    return re.sub(r"<!-- generated: (.+?) -->", lambda part: _GENERATORS[part[1]](), linked)


def _exists(target: str, anchor: str) -> bool:
    path = _CHECKOUT / target
    if not (anchor and path.is_file()):
        return path.exists()
    headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor[1:] in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
