"""The conversation that a command line gives: an argument, stdin, a file, a messages file."""

import os
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from tokenglass.cli.output import say
from tokenglass.configs import InputError, Settings, read_text
from tokenglass.configs.origins import Origin
from tokenglass.engine import Message, Text, read_image
from tokenglass.engine.request import PROMPT_LIMIT
from tokenglass.engine.text.attachments import named_block
from tokenglass.engine.text.requests import read_request

Prompt = Annotated[str | None, typer.Argument(help="The message. Whatever is piped to stdin goes before it.")]
Files = Annotated[list[Path] | None, typer.Option("-f", "--file", help="A file to put before the prompt. Repeatable.")]
Messages = Annotated[Path | None, typer.Option(help="An OpenAI-style messages file to continue.")]
Images = Annotated[list[str] | None, typer.Option("--image", metavar="FILE", help="An image to show. Repeatable.")]
_QUIET_WAIT = 1.0  # seconds that a pipe may stay open before the user is told of the wait


def _is_piped() -> bool:
    """Whether stdin is a pipe or a file. Some programs give their children a socket in place of a pipe."""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)


def _read_stdin() -> str:
    if sys.stdin.isatty():
        say("Type the prompt, then press Ctrl+D.")
        return read_text(None, PROMPT_LIMIT)
    reminder = threading.Timer(_QUIET_WAIT, say, ["Waiting for the end of stdin. If it has no input, add < /dev/null."])
    reminder.start()
    try:
        return read_text(None, PROMPT_LIMIT)
    finally:
        reminder.cancel()


def _file_texts(files: list[Path]) -> list[str]:
    """One file is given as it is. Several get their names, so that the model can tell them apart."""
    texts = [_read_stdin() if str(file) == "-" else read_text(file, PROMPT_LIMIT) for file in files]
    if len(files) == 1:
        return texts
    names = [file.name for file in files]
    if len(set(names)) < len(names):
        names = [str(file) for file in files]
    return [named_block(name, text) for name, text in zip(names, texts, strict=True)]


def read(
    settings: Settings,
    prompt: str | None,
    files: list[Path] | None,
    messages: Path | None,
    note: Callable[[str], object],
    answering: bool = False,
    images: list[str] | None = None,
) -> tuple[list[Message], Settings]:
    """A request's tools and schema stand where the settings give none. A turn `answering` calls needs no prompt."""
    history, asked = read_request(messages, note) if messages else ([], {})
    if overruled := [name for name in asked if name in settings.origins]:
        note(f"The settings replace the {', '.join(overruled)} in {messages}.")
    settings = settings.taking({name: asked[name] for name in asked if name not in overruled}, Origin.MESSAGES_FILE)
    if settings.system and history and history[0].role == "system":
        note(f"The system setting replaces the system message in {messages}.")
    if files and prompt and os.path.isfile(prompt):  # as from -f *.txt
        note(f"The prompt is only the name {prompt}. To send several files, give -f before each.")
    parts = _file_texts(files or [])
    shown = [read_image(place) for place in images or ()]
    complete = answering or (history and history[-1].role != "assistant" and not shown)
    if prompt == "-" or (prompt is None and not parts and not complete):
        parts.append(_read_stdin())
    elif not answering and _is_piped():
        piped = _read_stdin()
        if piped.strip():
            parts.append(piped)
    if prompt is not None and prompt != "-":
        parts.append(prompt)
    if parts:
        text = "\n\n".join(parts if settings.raw else [part.rstrip("\n") for part in parts])
        if not (shown or (text if settings.raw else text.strip())):
            raise InputError("the prompt is empty")
        history.append(Message("user", [*shown, *[Text(text)] * bool(text)]))
    for notice in filter(None, (image.notice for message in history for image in message.images)):
        note(notice)
    return history, settings
