"""Prints docs/reference.md, from the settings schema and the commands themselves."""

import sys

import typer

from tokenglass.cli.commands import COMMANDS, build
from tokenglass.configs.schema import SPECS
from tokenglass.diagnostics.render import markdown

INTRODUCTION = """# Commands and settings

`make docs` generates this page. Data goes to stdout; progress and messages go to stderr. `--json` prints
[JSON](formats.md#json-output).

| Exit status | Meaning |
|--:|---|
| 0 | Done |
| 1 | A fault or regression was found |
| 2 | Bad input or usage |
| 3 | The engine, the server or Tokenglass itself failed |
| 125 | A `--launch` command never came up |
| 130 | Interrupted by Ctrl+C. Another signal gives 128 plus its number. |
| 141 | The output pipe of `doctor`, `why`, `scan` or `bench` closed before its verdict |"""

SETTINGS_INTRODUCTION = """## Settings

A setting can be a flag, a key in a settings file, or `/set NAME VALUE` in the chat. A command that takes settings also
takes `--preset NAME` and `--config FILE`. [Settings](settings.md) says which source wins."""


def table(heads, rows):
    """A table of our own help texts, whose backticks stay Markdown."""
    return markdown.table(heads, rows).replace("\\`", "`")


def groups():
    """The settings by group, in the schema's order."""
    grouped = {}
    for spec in SPECS.values():
        grouped.setdefault(spec.group, []).append(spec)
    return grouped


def setting_row(spec):
    flags = " ".join(spec.switches or spec.flags)
    default = "" if spec.default in (None, ()) else str(spec.default)
    if isinstance(spec.default, bool):
        default = default.lower()
    return [spec.name, flags, default, spec.accepts, spec.help]


def settings_sections():
    for group, specs in groups().items():
        yield f"### {group}"
        yield table(["Name", "Flags", "Default", "Values", "Meaning"], map(setting_row, specs))


def settings_taken(names):
    """Say which settings a command has flags for: whole groups, groups less a few, or single flags."""
    phrases = []
    for group, specs in groups().items():
        taken = [f"`{spec.flags[0]}`" for spec in specs if spec.name in names]
        missing = [f"`{spec.flags[0]}`" for spec in specs if spec.name not in names]
        if not missing:
            phrases.append(group)
        elif len(missing) < len(taken):
            phrases.append(f"{group} (without {', '.join(missing)})")
        else:
            phrases += taken
    return f"Settings: {', '.join(phrases)}."


def argument_row(parameter):
    if parameter.opts[0].startswith("-"):
        return [" ".join(parameter.opts + parameter.secondary_opts), parameter.help]
    return [parameter.metavar or parameter.name.upper(), parameter.help]


def command_sections(name, command):
    """The section of a command, or one for each of its subcommands."""
    if hasattr(command, "commands"):
        for subname, subcommand in command.commands.items():
            yield from command_sections(f"{name} {subname}", subcommand)
        return
    settings = {
        parameter.name for parameter in command.params if getattr(parameter, "rich_help_panel", None) in groups()
    }
    described_elsewhere = {*settings, "preset", "config"}
    arguments = [parameter for parameter in command.params if parameter.name not in described_elsewhere]
    yield f"### {name}"
    yield " ".join(command.help.split())
    if arguments:
        yield table(["Argument", "Meaning"], map(argument_row, arguments))
    if settings:
        yield settings_taken(settings)


def main():
    root = typer.main.get_command(build(*COMMANDS))
    sections = [INTRODUCTION, "## Commands"]
    for name in COMMANDS:
        sections += command_sections(name, root.commands[name])
    sections += [SETTINGS_INTRODUCTION, *settings_sections()]
    sys.stdout.buffer.write(("\n\n".join(sections) + "\n").encode())


if __name__ == "__main__":
    main()
