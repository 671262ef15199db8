"""Finding and reading traces. docs/formats.md describes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tokenglass.configs import MIB, InputError
from tokenglass.configs.files import read_bytes
from tokenglass.diagnostics.detectors.findings import OF_THE_EXCHANGE
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import codec, images
from tokenglass.diagnostics.traces.folder import outline, stored
from tokenglass.diagnostics.traces.writer import VERSION
from tokenglass.engine.events import Failed, Prompt
from tokenglass.engine.remote import bodies

CUT_SHORT = "the trace ends before the reply did"
SIZE_LIMIT = 512 * MIB
# What using a record raises when the line is not as a trace's must be.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, StopIteration)


def find(name: str | None, kinds: tuple[str, ...] = ("reply",)) -> Path:
    """A trace by path, by part of its name, or the newest of these kinds that has anything in it."""
    if name and Path(name).exists():
        return Path(name)
    for path in stored():
        if name is None or name == "last":
            if kind(path) in kinds and outline(path).begun:
                return path
        elif name in path.name:
            return path
    if name:
        raise InputError(f"there is no trace {name!r}")
    raise InputError("there are no traces yet: chat or `run` first")


def kind(path: Path) -> str:
    """What a trace is of: "embedding" or "reply". `load` explains a file that is neither."""
    with suppress(OSError, ValueError, AttributeError, RecursionError), path.open("rb") as file:
        header = json.loads(file.readline(MIB))
        if header.get("kind") == "embedding":
            return "embedding"
    return "reply"


@contextmanager
def open_records(path: Path, expected: str) -> Iterator[Iterator[dict[str, Any]]]:
    """Give a trace's records, up to its last whole line.

    An error in using a record becomes an InputError that names its line. If it is the first, that says instead that
    the file is not the `expected` thing.
    """
    lines = _whole_lines(path)
    numbers_read: list[int] = []

    def records() -> Iterator[dict[str, Any]]:
        for number, line in enumerate(lines, 1):
            if line.strip():
                numbers_read.append(number)
                yield json.loads(line)

    try:
        yield records()
    except _DAMAGE:
        if len(numbers_read) > 1:
            raise InputError(f"{path} is damaged at line {numbers_read[-1]}") from None
        raise InputError(f"{path} is not {expected}") from None


def _whole_lines(path: Path) -> list[bytes]:
    """A file's lines, as bytes, since the last may end inside a character. That one counts only if it is whole JSON."""
    *lines, unterminated = read_bytes(path, SIZE_LIMIT).split(b"\n")
    with suppress(ValueError, RecursionError):
        if json.loads(unterminated):
            lines.append(unterminated)
    return lines


def check_header(path: Path, header: dict[str, Any]) -> None:
    """Raise ValueError if this is no trace's first line, and InputError if its version is too new."""
    if header["type"] != "trace":
        raise ValueError
    if header["version"] > VERSION:
        raise InputError(f"{path} is a version {header['version']} trace; this Tokenglass reads up to {VERSION}")


def load(path: Path) -> Recording:
    """Read a reply's trace. Its events are added to a new recording, so the detectors run on it again."""
    with open_records(path, "a Tokenglass trace") as records:
        header = next(records)
        recording = _new_recording(path, header)
        for record in records:
            if record["type"] == "verdict":
                recording.verdict = codec.verdict(record)
                continue
            if record["type"] == "finding" and record.get("kind") in OF_THE_EXCHANGE:
                recording.add_finding(codec.finding(record))  # it rests on the response, which is not read again
                continue
            event = codec.event(record)
            if event is None:
                continue
            if isinstance(event, Prompt) and event.exchange:
                # What is stored only once: the images of a request's body, and the messages that only it holds.
                exchange = event.exchange
                exchange.missing_images = images.attach(path, exchange.body, record["exchange"].get("images", []))
                if header["messages"] is None:
                    recording.request.messages = bodies.read(exchange, recording.request.settings).messages
            recording.add(event)
    recording.earlier_images = images.earlier(path, recording)
    if not recording.done and recording.error is None:
        recording.add(Failed(CUT_SHORT, "other"))
        recording.cut_short = True
    return recording


def _new_recording(path: Path, header: dict[str, Any]) -> Recording:
    check_header(path, header)
    if header.get("kind") == "embedding":
        raise InputError(f"{path} is an embedding trace, which holds no reply; `tokenglass trace show` prints it")
    request = codec.request(header, fetch_image=partial(images.fetch, path))
    return Recording(request=request, trace=path)
