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
from tokenglass.engine import Image, Message, Text, read_image
from tokenglass.engine.text.attachments import named_block
from tokenglass.engine.text.message import PROMPT_LIMIT
from tokenglass.engine.text.requests import read_messages_file

PromptArgument = Annotated[str | None, typer.Argument(help="The message. Whatever is piped to stdin goes before it.")]
Files = Annotated[list[Path] | None, typer.Option("-f", "--file", help="A file to put before the prompt. Repeatable.")]
Messages = Annotated[Path | None, typer.Option(help="An OpenAI-style messages file to continue.")]
Images = Annotated[list[str] | None, typer.Option("--image", metavar="FILE", help="An image to show. Repeatable.")]
_QUIET_WAIT = 1.0  # seconds that a pipe may stay open before the user is told of the wait
_END_OF_INPUT = "Ctrl+Z and Enter" if sys.platform == "win32" else "Ctrl+D"


def _is_piped() -> bool:
    """Whether stdin is a pipe or a file. Some programs give their children a socket in place of a pipe."""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)


def _read_stdin() -> str:
    """Read stdin to its end, and tell the user if that means waiting for them."""
    if sys.stdin.isatty():
        say(f"Type the prompt, then press {_END_OF_INPUT}.")
        return read_text(None, PROMPT_LIMIT)
    waiting = f"Waiting for the end of stdin. If it has no input, add < {os.devnull}."
    reminder = threading.Timer(_QUIET_WAIT, say, [waiting])
    reminder.start()
    try:
        return read_text(None, PROMPT_LIMIT)
    finally:
        reminder.cancel()


def _file_texts(files: list[Path]) -> list[str]:
    """The text of each file. One is given as it is; several get their names, to tell them apart."""
    texts = [_read_stdin() if str(file) == "-" else read_text(file, PROMPT_LIMIT) for file in files]
    if len(files) == 1:
        return texts
    names = [file.name for file in files]
    if len(set(names)) < len(names):
        names = [str(file) for file in files]
    return [named_block(name, text) for name, text in zip(names, texts, strict=True)]


def read_conversation(
    settings: Settings,
    prompt: str | None,
    files: list[Path] | None,
    messages: Path | None,
    images: list[str] | None,
    note: Callable[[str], object],
    answering_calls: bool = False,
) -> tuple[list[Message], Settings]:
    """Gather the messages to send, and the settings with any tools and schema that the messages file adds.

    A turn that is `answering_calls` of tools needs no prompt, and leaves stdin alone.
    """
    history: list[Message] = []
    if messages:
        history, settings = _history_and_settings(messages, settings, note)
    if files and prompt and os.path.isfile(prompt):  # as from -f *.txt
        note(f"The prompt is only the name {prompt}. To send several files, give -f before each.")
    texts = _file_texts(files or [])
    attached = [read_image(path) for path in images or ()]

    history_awaits_reply = bool(history) and history[-1].role != "assistant" and not attached
    has_something_to_send = prompt is not None or bool(texts) or answering_calls or history_awaits_reply
    if prompt == "-" or not has_something_to_send:
        texts.append(_read_stdin())
    elif not answering_calls and _is_piped():
        piped = _read_stdin()
        if piped.strip():
            texts.append(piped)
    if prompt is not None and prompt != "-":
        texts.append(prompt)
    if texts:
        history.append(_user_message(texts, attached, raw=settings.raw))

    for message in history:
        for image in message.images:
            if image.notice:
                note(image.notice)
    return history, settings


def _history_and_settings(
    path: Path, settings: Settings, note: Callable[[str], object]
) -> tuple[list[Message], Settings]:
    """Read a request's messages. Its tools and schema count only where the settings give none."""
    history, requested = read_messages_file(path, note)
    overruled = [name for name in requested if name in settings.origins]
    if overruled:
        note(f"The settings replace the {', '.join(overruled)} in {path}.")
    kept = {name: value for name, value in requested.items() if name not in overruled}
    settings = settings.taking(kept, Origin.MESSAGES_FILE)
    if settings.system and history and history[0].role == "system":
        note(f"The system setting replaces the system message in {path}.")
    return history, settings


def _user_message(texts: list[str], images: list[Image], raw: bool) -> Message:
    """One message of the images and then the texts, a blank line apart. A raw prompt keeps all its whitespace."""
    if raw:
        text = "\n\n".join(texts)
        is_empty = not text
    else:
        text = "\n\n".join(part.rstrip("\n") for part in texts)
        is_empty = not text.strip()
    if is_empty and not images:
        raise InputError("the prompt is empty")
    return Message("user", [*images, Text(text)] if text else images)
