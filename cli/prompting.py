"""The conversation that a command line gives: an argument, stdin, a file, a messages file."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from tokenglass.cli.output import say
from tokenglass.configs import InputError, Settings, read_text
from tokenglass.engine import Message, Text, read_image
from tokenglass.engine.request import PROMPT_LIMIT
from tokenglass.engine.text.requests import read_request

Prompt = Annotated[str | None, typer.Argument(help="The message. Without it, or with -, stdin is read.")]
File = Annotated[Path | None, typer.Option("-f", "--file", help="A file to put before the prompt.")]
Messages = Annotated[Path | None, typer.Option(help="An OpenAI-style messages file to continue.")]
Images = Annotated[list[str] | None, typer.Option("--image", metavar="FILE", help="An image to show. Repeatable.")]


def read(
    settings: Settings,
    prompt: str | None,
    file: Path | None,
    messages: Path | None,
    note: Callable[[str], object],
    answering: bool = False,
    images: list[str] | None = None,
) -> tuple[list[Message], Settings]:
    """A request's tools and schema stand where the settings give none. A turn `answering` calls needs no prompt."""
    history, asked = read_request(messages, note) if messages else ([], {})
    if overruled := [name for name in asked if name in settings.origins]:
        note(f"The settings replace the {', '.join(overruled)} in {messages}.")
    settings = settings.taking({name: asked[name] for name in asked if name not in overruled}, "--messages")
    if settings.system and history and history[0].role == "system":
        note(f"The system setting replaces the system message in {messages}.")
    parts = [read_text(file, PROMPT_LIMIT)] if file else []
    shown = [read_image(place) for place in images or ()]
    complete = answering or (history and history[-1].role != "assistant" and not shown)
    if prompt == "-" or (prompt is None and not parts and not complete):
        if sys.stdin.isatty():
            say("Type the prompt, then press Ctrl+D.")
        parts.append(read_text(None, PROMPT_LIMIT))
    elif prompt is not None:
        parts.append(prompt)
    if parts:
        text = "\n\n".join(parts if settings.raw else [part.rstrip("\n") for part in parts])
        if not (shown or (text if settings.raw else text.strip())):
            raise InputError("the prompt is empty")
        history.append(Message("user", [*shown, *[Text(text)] * bool(text)]))
    for notice in filter(None, (image.notice for message in history for image in message.images)):
        note(notice)
    return history, settings
