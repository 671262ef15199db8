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
from typing import Any

from tokenglass.configs import Settings, paths
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import codec, images
from tokenglass.diagnostics.traces.deleting import prune
from tokenglass.engine.events import Event, Failed, Log, Progress, Prompt

# A trace says the lowest version that can hold it. In version 2, a request to a server is stored only once.
SELF_CONTAINED = 1
VERSION = 2
_LARGE_BODY = 64 * 1024  # characters, from which a tapped request's messages are not also written in the header
_ascii = json.JSONEncoder(default=codec.fields, separators=(",", ":"), check_circular=False).encode
_unicode = json.JSONEncoder(default=codec.fields, separators=(",", ":"), ensure_ascii=False).encode
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")  # for a terminal, or as a line's end
_unpruned: dict[object, int] = {}


def _encode(record: dict[str, Any], version: int) -> bytes:
    """Version 2 is UTF-8, since escapes would triple the size of most scripts."""
    if version == SELF_CONTAINED:
        return _ascii(record).encode() + b"\n"
    return _UNSAFE.sub(lambda char: f"\\u{ord(char[0]):04x}", _unicode(record)).encode() + b"\n"


class TraceFile:
    """A new trace that only its owner can read. Raises OSError when it cannot be written or reaches the size limit.

    If its first lines cannot be written, closing it leaves no file.
    """

    def __init__(self, settings: Settings, header: dict[str, Any], version: int = SELF_CONTAINED) -> None:
        self._limit = self._room = round(settings.trace_limit_mb * 1e6)
        self._version = version
        self.begun = False
        self.besides = 0  # bytes in its images
        now, folder = datetime.now(UTC), paths.traces_dir()
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.path = folder / f"{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}.jsonl"
        self._file = open(self.path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._header = {"type": "trace", "version": version, "created": now.isoformat(), **header}

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records if self.begun else chain([self._header], records):
            line = _encode(record, self._version)
            self._room -= len(line)
            if self._room < 0:
                raise OSError("it reached --trace-limit-mb")
            self._file.write(line)
        self._file.flush()
        self.begun = True

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        if not self.begun:
            with suppress(OSError):
                self.path.unlink()
        # Pruning looks at every trace, so a process that writes many does it once for each fiftieth of the limit.
        key = self.path.parent, self._limit
        _unpruned[key] = _unpruned.get(key, self._limit) + self._limit - self._room + self.besides
        if _unpruned[key] > self._limit / 50:
            _unpruned[key] = 0
            prune(self._limit)


def trouble(file: TraceFile | None, error: OSError) -> str:
    return f"The trace {'ends here' if file and file.begun else 'was not written'}: {error.strerror or error}."


class TraceWriter:
    """Writes each line as it comes, so a kill loses at most the last one. A fault ends the trace, not the reply."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._active = recording, recording.request.settings.trace
        self._file: TraceFile | None = None
        self._early: list[dict[str, Any]] = []  # until there is a prompt: a refused request leaves no trace

    def write(self, event: Event) -> str | None:
        """Returns a message if the trace had to end."""
        if not self._active or isinstance(event, Progress) or (isinstance(event, Log) and event.level == "info"):
            return None
        try:
            if self._file:
                self._file.append([codec.line(event)])
            elif isinstance(event, Prompt | Failed):
                self._begin(event)
            else:
                self._early.append(codec.line(event))
        except OSError as error:
            self._active = False
            return trouble(self._file, error)
        return None

    def _begin(self, event: Prompt | Failed) -> None:
        request = self._recording.request
        line = codec.line(event)
        files = {image.digest: image.data for image in request.images}
        version = SELF_CONTAINED
        with_messages = True
        if isinstance(event, Prompt) and event.exchange:
            detached = images.Detached(event.exchange.body)
            line["exchange"] = codec.fields(replace(event.exchange, body=detached.body))
            line["exchange"]["images"] = detached.places
            with_messages = not event.exchange.tapped or len(_ascii(detached.body)) < _LARGE_BODY
            files = files | detached.files if with_messages else detached.files
            if detached.places or not with_messages:
                version = VERSION
        self._file = TraceFile(request.settings, codec.header(request, with_messages), version)
        self._file.append([*self._early, line])
        self._recording.trace = self._file.path
        self._file.besides = sum(map(len, files.values()))
        images.keep(self._file.path, files)  # after the lines that name them, so that pruning spares them

    def close(self) -> None:
        if self._file:
            with suppress(OSError), closing(self._file):
                if self._active:
                    self._file.append(map(codec.line, self._recording.findings))


def keep_verdict(recording: Recording, verdict: dict[str, Any]) -> bool:
    """As a last line of its trace, if that can be written whole. The latest counts."""
    recording.verdict = verdict
    if not recording.trace or not recording.trace.is_file():
        return False
    line = _encode({"type": "verdict", **verdict}, SELF_CONTAINED)
    with suppress(OSError), recording.trace.open("r+b", buffering=0) as file:
        end = file.seek(-1, os.SEEK_END) + 1
        if file.read(1) != b"\n":  # after half a line, it would make a cut trace a damaged one
            return False
        if file.write(line) == len(line):
            return True
        file.truncate(end)
    return False
