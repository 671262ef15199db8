"""Documents from files, folders, stdin and JSON Lines. One that cannot be read keeps its place, with an error."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenglass.configs import MIB, InputError, read_text

_FILE_LIMIT = 256 * MIB
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


class Input(NamedTuple):
    """One document to embed, or the reason why it could not be read."""

    name: str
    text: str = ""
    error: str | None = None  # a whole message, which names the input


def gather(sources: Sequence[str], jsonl: bool = False) -> Iterator[Input]:
    """The documents in these sources, each of which is a file, a folder or "-" for stdin.

    With `jsonl`, every file is read as JSON Lines. Those named .jsonl or .ndjson always are.
    """
    for source in sources:
        if source == "-":
            yield from _from_file(None, jsonl)
        elif os.path.isdir(source):
            documents = list(_from_folder(Path(source), jsonl))
            if not documents:
                yield Input(source, error=f"{source} holds no files")
            yield from documents
        else:
            yield from _from_file(Path(source), jsonl)


def _from_folder(folder: Path, jsonl: bool) -> Iterator[Input]:
    """The documents in every file under a folder, by name, leaving out names that start with a dot."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        yield Input(str(folder), error=f"cannot read {folder}: {error.strerror}")
        return
    for path in paths:
        if os.path.isfile(path):
            yield from _from_file(path, jsonl)
        elif os.path.isdir(path) and not os.path.islink(path):
            yield from _from_folder(path, jsonl)
        else:  # a pipe would hang, and a linked folder could loop
            yield Input(str(path), error=f"{path} is not a regular file; to read it, name it on the command line")


def _from_file(path: Path | None, jsonl: bool) -> Iterator[Input]:
    """A file, or stdin for None, as one document or as one for each line."""
    name = str(path or "stdin")
    try:
        text = read_text(path, _FILE_LIMIT)
    except InputError as error:
        yield Input(name, error=str(error))
        return

    is_json_lines = jsonl or name.lower().endswith(_JSON_LINES_SUFFIXES)
    if not is_json_lines or not text.strip() or "\0" in text:  # an empty or binary file is refused later, as a whole
        yield Input(name, text)
        return
    # Not splitlines, which also cuts at U+2028: JSON allows that inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield _from_json_line(f"{name} line {number}", line)


def _from_json_line(name: str, line: str) -> Input:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return Input(name, error=f"{name} is not valid JSON")
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        return Input(name, error=f'{name} is neither a string nor an object with a "text" string')
    return Input(name, text)
