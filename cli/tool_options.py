"""The flags for tools that run. They are no settings, so no file, trace or conversation can give them."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tokenglass.cli.output import Status
from tokenglass.configs import InputError
from tokenglass.engine.events import Progress
from tokenglass.engine.text.message import PROMPT_LIMIT
from tokenglass.engine.tools.toolbox import Limits, Toolbox

_DEFAULT = Limits()
_PANEL = "MCP"
_LONGEST_RESULT = PROMPT_LIMIT // 5  # characters, of up to four bytes
_LONGEST_TIMEOUT = 86400

McpFiles = Annotated[
    list[Path] | None,
    typer.Option("--mcp", metavar="FILE", help="Run the tools of the servers in an mcpServers file. Repeatable."),
]
AllowedTools = Annotated[
    list[str] | None,
    typer.Option("--allow-tool", metavar="NAME", help="Run this tool of --mcp without asking. Repeatable."),
]
MaxRounds = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        rich_help_panel=_PANEL,
        help=f"Most rounds of calls that run unasked after one message. Default: {_DEFAULT.rounds}.",
    ),
]
ToolTimeout = Annotated[
    float | None,
    typer.Option(metavar="N", rich_help_panel=_PANEL, help=f"Seconds for one call. Default: {_DEFAULT.seconds}."),
]
MaxResult = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        max=_LONGEST_RESULT,
        rich_help_panel=_PANEL,
        help=f"Most characters of one result. Default: {_DEFAULT.characters}.",
    ),
]


def toolbox_for(
    files: list[Path] | None,
    allowed: list[str] | None,
    rounds: int | None,
    seconds: float | None,
    characters: int | None,
    note: Callable[[str], object],
) -> Toolbox | None:
    """The toolbox that these flags ask for, not yet started."""
    if seconds is not None and not 0 < seconds <= _LONGEST_TIMEOUT:
        raise InputError(f"--tool-timeout must be above 0, up to {_LONGEST_TIMEOUT}")
    if not files:
        if allowed or rounds or seconds or characters:
            raise InputError("--allow-tool, --max-rounds, --tool-timeout and --max-result need --mcp FILE")
        return None
    from tokenglass.engine.tools.server_file import ServerEntry, read_server_file

    servers: dict[str, ServerEntry] = {}
    for file in files:
        for name, entry in read_server_file(file, note).items():
            if servers.setdefault(name, entry) != entry:
                raise InputError(f"two --mcp files have a server named {name}")
    limits = Limits(rounds or _DEFAULT.rounds, seconds or _DEFAULT.seconds, characters or _DEFAULT.characters)
    return Toolbox(servers, allowed or (), limits)


@contextmanager
def started(toolbox: Toolbox | None, note: Callable[[str], object]) -> Iterator[None]:
    """Keep a toolbox's servers running for the length of the block."""
    if not toolbox:
        yield
        return
    with closing(toolbox):
        with Status() as status:
            status(Progress("Starting the MCP servers"))
            toolbox.start(note)
        yield
