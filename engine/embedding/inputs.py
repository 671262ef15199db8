"""Documents from files, folders, stdin and JSON Lines. One that cannot be read keeps its place, with an error."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenglass.configs import MIB, InputError, read_text

FILE_LIMIT = 256 * MIB


class Input(NamedTuple):
    name: str
    text: str = ""
    error: str | None = None  # a whole message, which names the input


def gather(sources: Sequence[str], jsonl: bool = False) -> Iterator[Input]:
    """A source is a file, a folder or "-" for stdin. Files named .jsonl or .ndjson are always JSON Lines."""
    for source in sources:
        if source == "-":
            yield from _file(None, jsonl)
        elif os.path.isdir(source):
            yield from list(_folder(Path(source), jsonl)) or [Input(source, error=f"{source} holds no files")]
        else:
            yield from _file(Path(source), jsonl)


def _folder(folder: Path, jsonl: bool) -> Iterator[Input]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        yield Input(str(folder), error=f"cannot read {folder}: {error.strerror}")
        return
    for path in paths:
        if os.path.isfile(path):
            yield from _file(path, jsonl)
        elif os.path.isdir(path) and not os.path.islink(path):
            yield from _folder(path, jsonl)
        else:  # a pipe would hang, and a linked folder could loop
            yield Input(str(path), error=f"{path} is not a regular file; to read it, name it on the command line")


def _file(path: Path | None, jsonl: bool) -> Iterator[Input]:
    name = str(path or "stdin")
    try:
        text = read_text(path, FILE_LIMIT)
    except InputError as error:
        yield Input(name, error=str(error))
        return
    if (jsonl or name.lower().endswith((".jsonl", ".ndjson"))) and text.strip() and "\0" not in text:
        # Not splitlines, which also cuts at U+2028: JSON allows that inside a string.
        lines = enumerate(text.split("\n"), 1)
        yield from (_line(f"{name} line {number}", line) for number, line in lines if line.strip())
    else:
        yield Input(name, text)


def _line(name: str, line: str) -> Input:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return Input(name, error=f"{name} is not valid JSON")
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        return Input(name, error=f'{name} is neither a string nor an object with a "text" string')
    return Input(name, text)
