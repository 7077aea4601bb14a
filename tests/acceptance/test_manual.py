"""Runs the commands of the README and the tutorial, and checks the output that they show.

In a `console` block, each line after a command must be part of a line of its output, in order. `…` stands for any
text. A command exits 0, unless it ends in a comment such as `# exits 1`.
"""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def blocks(page, language):
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run(command, folder):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    variables |= {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"], "COLUMNS": "300"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, shell=True, cwd=folder, env=variables, **output)


@pytest.mark.parametrize(("page", "folder"), [("README.md", "."), ("docs/tutorial.md", "examples/tutorial")])
def test_each_command_prints_what_the_page_shows(tmp_path, page, folder):
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("amd-*"))
    examples = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]
    assert examples
    for example in examples:
        command, *shown = example.splitlines()
        status = re.search(r"# exits (\d)$", command)
        result = run(command, tmp_path / folder)
        assert result.returncode == (int(status[1]) if status else 0), f"{command}\n{result.stdout}"
        printed = pytest.LineMatcher([" ".join(line.split()) for line in result.stdout.splitlines()])
        excerpts = [[re.escape(" ".join(part.split())) for part in line.split("…")] for line in shown]
        printed.re_match_lines([".*" + ".*".join(parts) for parts in excerpts])


def test_the_readmes_first_command_writes_the_page(tmp_path):
    """test_installed.py covers the steps before the last, which make the environment."""
    command = blocks("README.md", "sh")[0].rpartition("&& .venv/bin/")[2]
    result = run(command, tmp_path)
    assert result.returncode == 0, result.stdout
    assert (tmp_path / "amd-report/matrix.html").stat().st_size > 100_000


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[1].strip() in (CHECKOUT / ".ci/run").read_text(encoding="utf-8")
