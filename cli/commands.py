"""The table of subcommands."""

import functools
import importlib
import os
import sys
from typing import Any

import typer

from tokenglass.cli.repeats import Command

# Each is a module here with a `command` function or an `app`. Only the one in use is imported.
COMMANDS = {
    "chat": "Chat in the terminal. This is the default command.",
    "run": "Answer one prompt on stdout.",
    "conversations": "List, search, export, rename and delete saved conversations.",
    "models": "List the models on this machine, and some to download.",
    "embed": "Embed documents of any length.",
    "why": "Explain a recorded reply.",
    "tap": "Record what your own client and server say to each other.",
    "doctor": "Check a model, on this build, with these settings.",
    "diff": "Compare two configurations or two quantisations on a text.",
    "lens": "Show what each layer would predict for the next token.",
    "scan": "Find broken output in text or token ids from any runtime.",
    "tokenize": "Show a text's token ids, pieces and bytes.",
    "inspect": "Show a model's metadata, template and memory needs.",
    "trace": "List, show, export and replay recorded replies.",
    "bench": "Measure speed, latency, memory and correctness.",
    "devices": "List the backends in this build and each device's memory.",
    "rpc-serve": "Lend this machine to another as an offload device.",
}
_JUDGES = ("doctor", "why", "scan", "bench")


def _guarded(command: Any, name: str = "") -> Any:
    """Typer would exit with 1 on a closed pipe, and 1 means that a fault was found."""

    @functools.wraps(command)
    def guard(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if name in _JUDGES:  # its status is its verdict, which it never reached
                raise typer.Exit(141) from None

    return guard


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tokenglass {version('tokenglass')}")
        raise typer.Exit


def build(*names: str) -> typer.Typer:
    """The application, with these commands loaded and the others only listed."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.info.context_settings = {"help_option_names": ["-h", "--help"]}

    @app.callback()
    def root(_: bool = typer.Option(False, "--version", callback=_version, help="Print the version.")) -> None:
        """A terminal chat for local language models that shows what the model is doing."""

    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"tokenglass.cli.{name.replace('-', '_')}") if name in names else None
        if module is None:
            app.command(name, help=summary)(lambda: None)
        elif hasattr(module, "app"):
            for info in module.app.registered_commands:
                info.callback = _guarded(info.callback)
                info.cls = Command
            app.add_typer(module.app, name=name, help=summary)
        else:
            description = f"{summary}\n\n{module.command.__doc__ or ''}"
            app.command(name, cls=Command, help=description)(_guarded(module.command, name))
    return app
