"""Runs the examples in the README and in docs/. The code blocks of a page run in order, in one directory."""

import contextlib
import io
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from moe_runner.chips.chip import load_chip
from moe_workloads.models import load_model

ROOT = Path(__file__).parents[1]
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

NEEDS_ENVIRONMENT = re.compile(r"^(make|pip install|ray start|kubectl|moe-runner record) ", re.MULTILINE)
"""Shell blocks that install packages, or that need a device, a cluster or a download."""

PRINTED_VALUE = re.compile(r"^print\(.*\)  # (?!columns:)(.*)$", re.MULTILINE)
"""The comment after a `print` is its expected output."""


def find_examples(page):
    """(language, source) of each block that can run here. `text` marks a block that is no example."""
    return [
        (language, source)
        for language, source in CODE_BLOCK.findall(page.read_text())
        if language != "text" and not NEEDS_ENVIRONMENT.search(source)
    ]


def run_shell_line(cli, line):
    """The line's stdout. moe-runner runs in this process, which saves its start-up."""
    words = shlex.split(line, comments=True)
    if words[:1] != ["moe-runner"]:
        return subprocess.check_output(["bash", "-c", line], text=True)
    result = cli(*words[1:])
    assert result.exit_code == 0, f"{line}\n{result.stderr}"
    return result.stdout


def run_python_block(source, namespace):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(source, namespace)
    for expected_line in PRINTED_VALUE.findall(source):
        assert expected_line in output.getvalue().splitlines()


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("page", list(filter(find_examples, ALL_PAGES)), ids=lambda page: page.name)
def test_examples_run(cli, page):
    namespace = {}
    for language, source in find_examples(page):
        if language == "sh":
            for line in source.splitlines():
                run_shell_line(cli, line)
        elif language == "console":
            command, expected_output = source.removeprefix("$ ").split("\n", 1)
            assert run_shell_line(cli, command) == expected_output
        elif language == "python":
            run_python_block(source, namespace)
        elif language == "toml":
            Path("example.toml").write_text(source)
            is_model = tomllib.loads(source).keys() & {"experts", "layers", "moe_layers"}
            (load_model if is_model else load_chip)("example.toml")
        else:
            pytest.fail(f"{page.name} has a code block in the language {language!r}:\n{source}")


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), path
