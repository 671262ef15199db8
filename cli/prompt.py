"""The conversation that a command line gives: an argument, stdin, a file, a messages file."""

import os
import stat
import sys
import threading
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tokenglass.cli.output import say
from tokenglass.configs import InputError, Settings, read_text
from tokenglass.configs.origins import Origin
from tokenglass.engine import Image, Message, Text, read_image
from tokenglass.engine.text.attachments import Attachment, read_attachments
from tokenglass.engine.text.message import PROMPT_LIMIT
from tokenglass.engine.text.requests import read_messages_file

PromptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="PROMPT", help="The message. Whatever is piped to stdin goes before it.")
]
Files = Annotated[
    list[str] | None,
    typer.Option("-f", "--file", metavar="PATH", help="A text file, PDF, folder or glob to send first. Repeatable."),
]
Messages = Annotated[Path | None, typer.Option(metavar="FILE", help="An OpenAI-style messages file to continue.")]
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


class Prompted(NamedTuple):
    messages: list[Message]
    settings: Settings  # with any tools and schema that the messages file adds
    attachments: list[Attachment]  # as the last message holds them


def _prompt_and_files(arguments: list[str], files: list[str]) -> tuple[str | None, list[str]]:
    """The prompt, and the files with those that a shell made of `-f *.txt`.

    One argument is always the prompt, so that no text which a script passes on can make it read a file.
    """
    if not arguments:
        return None, files
    texts = [argument for argument in arguments if not (files and os.path.isfile(argument))]
    if len(texts) > 1:
        raise InputError(
            f"there are {len(texts)} prompts; put the prompt in quotes, -m before a model and -f before a folder"
        )
    prompt = texts[0] if texts else arguments[-1]
    more_files = list(arguments)
    more_files.remove(prompt)
    return prompt, files + more_files


def _attachments(sources: list[str], note: Callable[[str], object]) -> list[Attachment]:
    """One file is given as it is; several get their names, to tell them apart."""
    attachments = []
    for is_stdin, run_of_sources in groupby(sources, key=lambda source: source == "-"):
        if is_stdin:
            attachments.append(Attachment("-", _read_stdin()))
        else:
            attachments += read_attachments(list(run_of_sources), note)
    return attachments if len(attachments) == 1 else [attachment.as_block() for attachment in attachments]


def read_conversation(
    settings: Settings,
    arguments: list[str] | None,
    files: list[str] | None,
    messages: Path | None,
    images: list[str] | None,
    note: Callable[[str], object],
    answering_calls: bool = False,
) -> Prompted:
    """Gather the messages to send. A turn that is `answering_calls` needs no prompt, and leaves stdin alone."""
    history: list[Message] = []
    if messages:
        history, requested = read_messages_file(messages, note)
        settings = with_requested(settings, requested, history, str(messages), note)
    prompt, files = _prompt_and_files(arguments or [], files or [])
    if files and prompt and os.path.isfile(prompt):
        note(f"The prompt is only the name {prompt}. To send that file too, add a prompt, or give -f before each.")
    attachments = _attachments(files, note)
    texts = [attachment.text for attachment in attachments]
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
        history.append(user_message(texts, attached, raw=settings.raw))
    note_images(history, note)
    return Prompted(history, settings, attachments)


def note_images(messages: list[Message], note: Callable[[str], object]) -> None:
    for message in messages:
        for image in message.images:
            if image.notice:
                note(image.notice)


def with_requested(
    settings: Settings, requested: dict[str, Any], history: list[Message], place: str, note: Callable[[str], object]
) -> Settings:
    """The settings with a request's tools and schema, which count only where the settings give none."""
    overruled = [name for name in requested if name in settings.origins]
    if overruled:
        note(f"The settings replace the {', '.join(overruled)} in {place}.")
    kept = {name: value for name, value in requested.items() if name not in overruled}
    if settings.system and history and history[0].role == "system":
        note(f"The system setting replaces the system message in {place}.")
    return settings.taking(kept, Origin.MESSAGES_FILE)


def user_message(texts: list[str], images: list[Image], raw: bool) -> Message:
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
