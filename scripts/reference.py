"""Prints docs/reference.md, from the settings schema and the commands themselves."""

import sys

import typer

from tokenglass.cli.commands import COMMANDS, build
from tokenglass.configs.schema import SPECS
from tokenglass.diagnostics.render import markdown

INTRODUCTION = """# Commands and settings

`make docs` generates this page.

Exit status: 0 done, 1 a fault or regression was found, 2 bad input or usage, 3 the engine, the server or Tokenglass
itself failed, 130 interrupted, 141 the pipe closed before a verdict. Data goes to stdout; progress and messages go to
stderr.

## Settings

Later sources win: defaults, [the model's advice](models.md#the-models-advice), your `settings.toml`, `--preset`,
`--config`, flags. In a file or `/set`, a key is the setting's name or any of its flags. [Files](formats.md) says where
`settings.toml` is. A note names each setting from the last three sources that the command has no use for."""


def settings():
    for group in dict.fromkeys(spec.group for spec in SPECS.values()):
        rows = [
            (
                spec.name,
                " ".join(spec.switches or spec.flags),
                "" if spec.default in (None, ()) else spec.default,
                spec.accepts,
                spec.help,
            )
            for spec in SPECS.values()
            if spec.group == group
        ]
        yield f"### {group}\n\n" + markdown.table(["Name", "Flags", "Default", "Values", "Meaning"], rows)


def commands(group, path):
    for name in COMMANDS if path == "tokenglass" else group.commands:
        command = group.commands[name]
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")
            continue
        shared = [p for p in command.params if getattr(p, "rich_help_panel", None)]
        own = [p for p in command.params if p not in shared and p.name not in ("preset", "config")]
        yield f"### {path} {name}\n\n" + " ".join(command.help.split())
        if own:
            names = [" ".join(p.opts + p.secondary_opts) if p.opts[0][0] == "-" else p.name.upper() for p in own]
            yield markdown.table(["Argument", "Meaning"], zip(names, [p.help for p in own], strict=True))
        if shared:
            yield f"It takes settings from: {', '.join(dict.fromkeys(p.rich_help_panel for p in shared))}."


if __name__ == "__main__":
    root = typer.main.get_command(build(*COMMANDS))
    page = "\n\n".join([INTRODUCTION, *settings(), "## Commands", *commands(root, "tokenglass")])
    sys.stdout.buffer.write(f"{page}\n".encode())
