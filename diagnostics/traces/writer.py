"""Writing a trace: a header line, then one event per line. docs/formats.md describes them."""

import json
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from tokenglass.configs import Settings, paths
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import codec, images
from tokenglass.diagnostics.traces.deletion import prune
from tokenglass.engine.events import Event, Failed, Log, Progress, Prompt, Received

# A trace says the lowest version that can hold it. In version 2, a request to a server is stored only once.
SELF_CONTAINED = 1
VERSION = 2
_LARGE_BODY = 64 * 1024  # characters, from which a tapped request's messages are not also written in the header
_BYTES_PER_MB = 1e6
_PRUNINGS_PER_LIMIT = 50

_ascii_json = json.JSONEncoder(default=codec.fields, separators=(",", ":"), check_circular=False).encode
_unicode_json = json.JSONEncoder(default=codec.fields, separators=(",", ":"), ensure_ascii=False).encode
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")  # for a terminal, or as a line's end

_bytes_since_pruning: dict[tuple[Path, int], int] = {}  # that this process wrote, by folder and limit


def _encode(record: dict[str, Any], version: int) -> bytes:
    """A record as a line. Version 1 is ASCII. Version 2 is UTF-8, as escapes would triple the size of most scripts."""
    if version == SELF_CONTAINED:
        return _ascii_json(record).encode() + b"\n"
    text = _UNSAFE.sub(lambda character: f"\\u{ord(character[0]):04x}", _unicode_json(record))
    return text.encode() + b"\n"


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _prune_if_due(folder: Path, limit: int, new_bytes: int) -> None:
    """Prune after a process's first trace, and then once for each fiftieth of the limit: it looks at every trace."""
    key = (folder, limit)
    _bytes_since_pruning[key] = _bytes_since_pruning.get(key, limit) + new_bytes
    if _bytes_since_pruning[key] > limit / _PRUNINGS_PER_LIMIT:
        _bytes_since_pruning[key] = 0
        prune(limit)


class TraceFile:
    """A new trace that only its owner can read. Raises OSError when it cannot be written or reaches the size limit.

    If its first lines cannot be written, closing it leaves no file.
    """

    def __init__(self, settings: Settings, header: dict[str, Any], version: int = SELF_CONTAINED) -> None:
        self.begun = False  # its first lines are written
        self.image_bytes = 0  # stored beside it, which count towards the next pruning
        self._limit = round(settings.trace_limit_mb * _BYTES_PER_MB)
        self._size = 0
        self._version = version
        now = datetime.now(UTC)
        self._header = {"type": "trace", "version": version, "created": now.isoformat(), **header}
        folder = paths.traces_dir()
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.path = folder / f"{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}.jsonl"
        self._file = open(self.path, "xb", opener=_open_privately)  # noqa: SIM115

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        """Write these lines and flush them. The first call writes the header before them."""
        if not self.begun:
            records = chain([self._header], records)
        for record in records:
            line = _encode(record, self._version)
            self._size += len(line)
            if self._size > self._limit:
                raise OSError("it reached --trace-limit-mb")
            self._file.write(line)
        self._file.flush()
        self.begun = True

    def close(self) -> None:
        """Close the file, and prune its folder if that is due."""
        with suppress(OSError):
            self._file.close()
        if not self.begun:
            with suppress(OSError):
                self.path.unlink()
        _prune_if_due(self.path.parent, self._limit, self._size + self.image_bytes)


def describe_failure(file: TraceFile | None, error: OSError) -> str:
    """The notice for a trace that could not be written, or not to its end."""
    outcome = "ends here" if file and file.begun else "was not written"
    return f"The trace {outcome}: {error.strerror or error}."


class TraceWriter:
    """Writes each line as it comes, so a kill loses at most the last one. A fault ends the trace, not the reply."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._active = recording.request.settings.trace
        self._file: TraceFile | None = None
        self._held_lines: list[dict[str, Any]] = []  # until there is a prompt: a refused request leaves no trace

    def write(self, event: Event) -> str | None:
        """Add an event to the trace. Returns a message if the trace had to end."""
        if not self._active:
            return None
        if isinstance(event, Progress | Received) or (isinstance(event, Log) and event.level == "info"):
            return None
        try:
            if self._file:
                self._file.append([codec.line(event)])
            elif isinstance(event, Prompt | Failed):
                self._begin(event)
            else:
                self._held_lines.append(codec.line(event))
        except OSError as error:
            self._active = False
            return describe_failure(self._file, error)
        return None

    def _begin(self, event: Prompt | Failed) -> None:
        """Create the file with its header, the held lines and this event, and store the request's images beside it."""
        request = self._recording.request
        line = codec.line(event)
        image_files = {image.digest: image.data for image in request.images}
        version = SELF_CONTAINED
        with_messages = True
        if isinstance(event, Prompt) and event.exchange:
            detached = images.Detached(event.exchange.body)
            line["exchange"] = codec.fields(replace(event.exchange, body=detached.body))
            line["exchange"]["images"] = detached.places
            if event.exchange.tapped and len(_ascii_json(detached.body)) >= _LARGE_BODY:
                with_messages = False
                image_files = {}
            image_files |= detached.files
            if detached.places or not with_messages:
                version = VERSION

        header = codec.header(request, with_messages=with_messages)
        self._file = TraceFile(request.settings, header, version)
        self._file.append([*self._held_lines, line])
        self._recording.trace = self._file.path
        self._file.image_bytes = sum(map(len, image_files.values()))
        images.keep(self._file.path, image_files)  # after the lines that name them, so that pruning spares them

    def close(self) -> None:
        """End the trace with the reply's findings."""
        if not self._file:
            return
        with suppress(OSError), closing(self._file):
            if self._active:
                self._file.append(map(codec.line, self._recording.findings))


def keep_verdict(recording: Recording, verdict: dict[str, Any]) -> bool:
    """Give a recording its verdict, and add that to its trace as a last line. Of several such lines the latest counts.

    Returns whether the line was written whole. If not, the trace stays as it was.
    """
    recording.verdict = verdict
    if not recording.trace or not recording.trace.is_file():
        return False
    line = _encode({"type": "verdict", **verdict}, SELF_CONTAINED)
    with suppress(OSError), recording.trace.open("r+b", buffering=0) as file:
        file.seek(-1, os.SEEK_END)
        last_byte = file.read(1)
        if last_byte != b"\n":  # after half a line, it would make a cut trace a damaged one
            return False
        old_size = file.tell()
        written = file.write(line)
        if written == len(line):
            return True
        file.truncate(old_size)
    return False
