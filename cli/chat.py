"""`tokenglass chat`."""

from typing import Annotated

import typer

from tokenglass.cli.launch import start
from tokenglass.cli.options import EVERYTHING, with_settings
from tokenglass.configs import Settings


@with_settings(*EVERYTHING, "Interface")
def command(
    settings: Settings,
    last: Annotated[bool, typer.Option("--continue", help="Continue the latest conversation.")] = False,
    resume: Annotated[str | None, typer.Option(metavar="ID", help="Continue this conversation.")] = None,
    starter: Annotated[bool, typer.Option("--starter", help="With no last model, use the tiny starter.")] = False,
) -> None:
    """Without -m, the last model opens, or else a picker. F1 lists the keys."""
    start(settings, resume or "last" if last or resume is not None else None, starter)
