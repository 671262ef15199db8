"""The manual's links lead somewhere, and its commands have only flags that exist."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from tokenglass.cli.commands import COMMANDS, build

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def anchors(page):
    prose = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_in(page):
    """The arguments of each `tokenglass …` in a page's code blocks and inline code."""
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    lines = [line for block in CODE_BLOCK.findall(text) for line in block.splitlines()]
    lines += re.findall(r"`([^`\n]+)`", CODE_BLOCK.sub("", text))
    for line in lines:
        command = re.search(r"(?:^|[ |])tokenglass (.*)", line)
        if command and "`" not in line:
            yield shlex.split(command[1], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_takes_the_flags_that_it_is_shown_with(page):
    root = typer.main.get_command(build(*COMMANDS))
    for words in commands_in(page):
        if words[:1] in (["--install-completion"], ["--show-completion"]):
            assert words[0] in {flag for parameter in root.params for flag in parameter.opts}
            continue
        words = words if words and not words[0].startswith("-") else ["chat", *words]
        command = root.commands[words[0]]
        if hasattr(command, "commands"):
            has_subcommand = words[1:] and not words[1].startswith("-")
            command = command.commands[words[1] if has_subcommand else "list"]
        accepted = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
        shown = {word for word in words if re.fullmatch(r"--?[a-z][a-z-]*", word)}
        assert shown <= accepted | {"--help", "--help-all"}, words
