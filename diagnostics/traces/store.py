"""Finding and reading traces. docs/formats.md describes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tokenglass.configs import MIB, InputError
from tokenglass.configs.files import read_bytes
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import codec, images
from tokenglass.diagnostics.traces.folder import outline, stored
from tokenglass.diagnostics.traces.writing import VERSION
from tokenglass.engine.events import Exchange, Failed, Prompt
from tokenglass.engine.remote import bodies

CUT_SHORT = "the trace ends before the reply did"
SIZE_LIMIT = 512 * MIB


def find(name: str | None, kinds: tuple[str, ...] = ("reply",)) -> Path:
    """A trace by path, by part of its name, or the newest of these kinds that has anything in it."""
    if name and Path(name).exists():
        return Path(name)
    for path in stored():
        if name in (None, "last"):
            if kind(path) in kinds and outline(path).begun:
                return path
        elif str(name) in path.name:
            return path
    raise InputError(f"there is no trace {name!r}" if name else "there are no traces yet: chat or `run` first")


def kind(path: Path) -> str:
    """Either "embedding" or "reply"; `load` explains a file that is neither."""
    with suppress(OSError, ValueError, AttributeError, RecursionError), path.open("rb") as file:
        if json.loads(file.readline(MIB)).get("kind") == "embedding":
            return "embedding"
    return "reply"


@contextmanager
def reading(path: Path, what: str) -> Iterator[Iterator[dict[str, Any]]]:
    """A trace's records, up to its last whole line. An error in using one names its line."""
    *lines, last = read_bytes(path, SIZE_LIMIT).split(b"\n")  # the last one may end inside a character
    with suppress(ValueError, RecursionError):
        lines += [last] if json.loads(last) else []
    read: list[int] = []

    def records() -> Iterator[dict[str, Any]]:
        for number in (number for number, line in enumerate(lines, 1) if line.strip()):
            read.append(number)
            yield json.loads(lines[number - 1])

    try:
        yield records()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, StopIteration):
        raise InputError(f"{path} is damaged at line {read[-1]}" if read[1:] else f"{path} is not {what}") from None


def load(path: Path) -> Recording:
    """Feed a trace's events again."""
    with reading(path, "a Tokenglass trace") as records:
        header = next(records)
        recording = _begin(path, header)
        for record in records:
            if event := codec.event(record):
                if isinstance(event, Prompt) and event.exchange:
                    places = record["exchange"].get("images", [])
                    _complete(path, recording, event.exchange, places, header["messages"] is None)
                recording.add(event)
            elif record["type"] == "verdict":
                recording.verdict = codec.verdict(record)
    recording.earlier_images = images.earlier(path, recording)
    if not recording.done and recording.error is None:
        recording.add(Failed(CUT_SHORT, "other"))
        recording.cut_short = True
    return recording


def _complete(path: Path, recording: Recording, exchange: Exchange, places: list[Any], only_in_body: bool) -> None:
    """Bring back what was stored once: the images in a request's body, and the messages that only it holds."""
    exchange.missing_images = images.attach(path, exchange.body, places)
    if only_in_body:
        recording.request.messages = bodies.read(exchange, recording.request.settings).messages


def check_header(path: Path, header: dict[str, Any]) -> None:
    if header["type"] != "trace":
        raise ValueError
    if header["version"] > VERSION:
        raise InputError(f"{path} is a version {header['version']} trace; this Tokenglass reads up to {VERSION}")


def _begin(path: Path, header: dict[str, Any]) -> Recording:
    check_header(path, header)
    if header.get("kind") == "embedding":
        raise InputError(f"{path} is an embedding trace, which holds no reply; `tokenglass trace show` prints it")
    return Recording(request=codec.request(header, partial(images.fetch, path)), trace=path)
