"""The table of subcommands."""

import errno
import functools
import importlib
import os
import sys
from typing import Any

import typer

from tokenglass.cli import exit_status
from tokenglass.cli.default_command import DefaultingGroup
from tokenglass.cli.help import Command

# Each is a module here with a `command` function or an `app`. Only the one in use is imported.
COMMANDS = {
    "chat": "Chat in the terminal. This is the default command.",
    "run": "Answer a prompt, or a file of prompts, on stdout.",
    "conversations": "List, search, export, rename and delete saved conversations.",
    "models": "List, download and remove models.",
    "embed": "Embed documents of any length.",
    "why": "Explain a recorded reply or its speed, a log, or a server that will not start.",
    "tap": "Record what your own client and server say to each other.",
    "doctor": "Check a model, on this build, with these settings.",
    "fix": "Write a mended copy of a model file.",
    "diff": "Compare two configurations or two quantisations on a text.",
    "lens": "Show what each layer would predict for the next token.",
    "scan": "Find broken output in text or token ids from any runtime.",
    "tokenize": "Show a text's token ids, pieces and bytes.",
    "inspect": "Show a model's metadata, template and memory needs.",
    "trace": "List, show, export and replay recorded replies.",
    "bench": "Measure speed, latency, memory and correctness.",
    "tune": "Find the fastest settings for a model on this machine.",
    "devices": "List the backends in this build and each device's memory.",
    "rpc-serve": "Lend this machine to another as an offload device.",
}
_STATUS_IS_VERDICT = ("doctor", "why", "scan", "bench", "fix")


def build(*loaded: str) -> typer.Typer:
    """Make the application, with these commands imported and the others only listed."""
    app = typer.Typer(cls=DefaultingGroup, pretty_exceptions_enable=False)
    app.info.context_settings = {"help_option_names": ["-h", "--help"]}

    @app.callback()
    def root(_: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version.")) -> None:
        """A terminal chat for local language models that shows what the model is doing."""

    for name, summary in COMMANDS.items():
        if name in loaded:
            _add_command(app, name, summary)
        else:
            app.command(name, help=summary)(lambda: None)
    return app


def _add_command(app: typer.Typer, name: str, summary: str) -> None:
    """Import a command's module, and add its function or its group of subcommands."""
    module = importlib.import_module(f"tokenglass.cli.{name.replace('-', '_')}")
    if hasattr(module, "app"):
        for subcommand in module.app.registered_commands:
            subcommand.callback = _surviving_closed_pipe(subcommand.callback, name)
            subcommand.cls = Command
        app.add_typer(module.app, name=name, help=summary)
    else:
        description = f"{summary}\n\n{module.command.__doc__ or ''}"
        command = _surviving_closed_pipe(module.command, name)
        app.command(name, cls=Command, help=description)(command)


def _surviving_closed_pipe(command: Any, name: str) -> Any:
    """Wrap a command so that `| head` ends it quietly. Typer would exit with 1, which means that a fault was found."""

    @functools.wraps(command)
    def wrapper(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
            sys.stdout.flush()
        except OSError as error:
            if not _is_closed_pipe(error):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if name in _STATUS_IS_VERDICT:  # it never reached one, so 0 would be untrue
                raise typer.Exit(exit_status.PIPE_CLOSED) from None

    return wrapper


def _is_closed_pipe(error: OSError) -> bool:
    """Windows's C library calls a write to a closed pipe an invalid argument."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tokenglass {version('tokenglass')}")
        raise typer.Exit
