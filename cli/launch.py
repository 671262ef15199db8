"""The `--launch` flag, which starts the user's own server for the length of a command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tokenglass.cli.output import Status
from tokenglass.configs import InputError, Settings
from tokenglass.configs.origins import Origin

_HELP = (
    "Start your own server with this shell command, use it as --url, and stop it. Exits with 125 if it never answers."
)
Launch = Annotated[str | None, typer.Option(metavar='"COMMAND {port}"', help=_HELP)]
Launches = Annotated[
    list[str] | None, typer.Option("--launch", metavar='"COMMAND {port}"', help=f"{_HELP} Repeatable.")
]


@contextmanager
def launching(command: str | None, settings: Settings) -> Iterator[Settings]:
    """Run the server, if there is a command for one, and yield the settings with its address."""
    if not command:
        yield settings
        return
    from tokenglass.engine.remote.launch import LaunchedServer

    if settings.comes_from("url", Origin.FLAG):
        raise InputError("give --url or --launch, not both")
    with Status() as status, LaunchedServer(command, settings.timeout, status) as server:
        status.clear()
        yield settings.changed(url=server.url)
