"""`tokenglass conversations`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from tokenglass.cli.options import Json
from tokenglass.cli.output import print_json, say, show
from tokenglass.configs import one_line, visible, write_text
from tokenglass.engine.conversations.store import Store

app = typer.Typer(no_args_is_help=True)
Id = Annotated[str, typer.Argument(metavar="ID", help="A conversation's id, the start of one, or `last`.")]


@app.command("list")
def list_all(as_json: Json = False) -> None:
    """List the conversations, newest first."""
    search([], as_json)


@app.command()
def search(words: Annotated[list[str], typer.Argument(help="Words, in any case.")], as_json: Json = False) -> None:
    """List those whose title or messages hold every word."""
    matches = Store().search(" ".join(words))
    if as_json:
        print_json(matches)
        return
    if not matches:
        say("No conversation matches." if words else "There are no conversations yet.")
        return
    table = Table("ID", "Updated", "Messages", "Title", box=None, pad_edge=False)
    for match in matches:
        updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(match.updated))
        table.add_row(match.id, updated, str(match.messages), one_line(match.title))
        if match.snippet:
            table.add_row("", "", "", Text(one_line(match.snippet), "dim"))
    show(table)


@app.command()
def export(
    name: Id = "last",
    output: Annotated[Path | None, typer.Option("-o", "--output", help="A file; .json implies --json.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="OpenAI-style messages instead of Markdown.")] = False,
) -> None:
    """Print the current branch of a conversation."""
    conversation = Store().load(name)
    text = conversation.as_json() if as_json else conversation.as_markdown()
    if output and as_json:
        write_text(output, text)
    elif output:
        conversation.export(output)
    else:
        print(visible(text) if sys.stdout.isatty() else text, end="")


@app.command()
def rename(name: Id, title: Annotated[str, typer.Argument(help="The new title.")]) -> None:
    """Give a conversation another title."""
    store = Store()
    store.rename(store.find(name), title)


@app.command()
def delete(
    names: Annotated[list[str], typer.Argument(metavar="ID...", help="Each one's id, or the start of it.")],
) -> None:
    """Delete conversations, with all their branches and their traces."""
    from tokenglass.diagnostics.traces.deletion import delete_conversation  # the other commands start faster without

    store = Store()
    conversation_ids = [store.find(name) for name in names]  # a wrong name is refused before any is deleted
    for conversation_id in conversation_ids:
        count = delete_conversation(store, conversation_id)
        say(f"Deleted {conversation_id} and {count} trace{'' if count == 1 else 's'}.")
