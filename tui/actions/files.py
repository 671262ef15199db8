"""Putting files into a message."""

import asyncio
import os

from tokenglass.engine import InputError
from tokenglass.engine.text.attachments import Attachment, read_attachments
from tokenglass.tui.formatting import counted
from tokenglass.tui.paths import complete_path, split_paths
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.session import Session

_MOST_LABELS = 4  # more files than this share one label
_MOST_LISTED = 10  # of those, in the note of their costs


async def attach_named(chat: ChatScreen, argument: str) -> None:
    """Attach the files after /file. The command goes back into the input, where it stays if one cannot be read."""
    command = f"/file {argument}"
    chat.focus_input(command)
    await attach(chat, command, split_paths(argument))


async def attach(chat: ChatScreen, typed: str, sources: list[str]) -> None:
    """Read files, folders and globs. The text `typed` stays in the input until then, and labels take its place."""
    session = chat.session
    for path in map(os.path.expanduser, sources):
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):  # a pipe would never end
            raise InputError(f"{path} is not a file")
    notices: list[str] = []
    files = [file.as_block() for file in await asyncio.to_thread(read_attachments, sources, notices.append)]
    costs = await _token_counts(session, files)
    chat.composer.attachments += files

    if len(files) <= _MOST_LABELS:
        labels = [chat.composer.fold(file.text, file.name, costs.get(file)) for file in files]
    else:
        text = "\n".join(file.text for file in files)
        labels = [chat.composer.fold(text, f"{len(files):,} files", sum(costs.values()) or None)]
        notices.insert(0, _list_of(files, costs))
    chat.composer.replace_last(typed, "".join(f"{label}\n" for label in labels))
    for notice in notices:
        session.add_note(notice)


async def _token_counts(session: Session, files: list[Attachment]) -> dict[Attachment, int]:
    """There are none unless a local model is idle."""
    settings = session.settings
    counts = await session.runner.ask(lambda engine: {file: engine.count(file.text, settings) or 0 for file in files})
    return counts or {}


def _list_of(files: list[Attachment], costs: dict[Attachment, int]) -> str:
    """The largest files, with their costs where those are known."""
    largest = sorted(files, key=lambda file: costs.get(file, len(file.text)), reverse=True)[:_MOST_LISTED]
    items = [f"{file.name} ({counted(costs[file], 'token')})" if costs else file.name for file in largest]
    if len(files) > len(largest):
        items.append(f"and {len(files) - len(largest):,} more")
    return f"Attached, largest first: {', '.join(items)}."


def suggest_files(typed: str, _: Session) -> list[tuple[str, str]]:
    return [(path, "") for path in complete_path(typed)]
