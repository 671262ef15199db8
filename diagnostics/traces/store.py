"""Trace files: a header line, then one event per line. docs/formats.md describes them."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tokenglass.configs import MIB, InputError, Settings, paths, read_text
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import codec, images
from tokenglass.engine.events import Event, Failed, Log, Progress, Prompt

VERSION = 1
CUT_SHORT = "the trace ends before the reply did"
SIZE_LIMIT = 512 * MIB
_encode = json.JSONEncoder(default=codec.fields, separators=(",", ":"), check_circular=False).encode
_unpruned: dict[object, int] = {}


class TraceFile:
    """A new trace that only its owner can read. Raises OSError when it cannot be written or reaches the size limit."""

    def __init__(self, settings: Settings, header: dict[str, Any]) -> None:
        self._limit = self._room = round(settings.trace_limit_mb * 1e6)
        self.besides = 0  # bytes in its images
        now, folder = datetime.now(UTC), paths.traces_dir()
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.path = folder / f"{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}.jsonl"
        self._file = open(self.path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._header = [{"type": "trace", "version": VERSION, "created": now.isoformat(), **header}]

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        header, self._header = self._header, []
        for record in chain(header, records):
            line = _encode(record).encode() + b"\n"
            self._room -= len(line)
            if self._room < 0:
                raise OSError("it reached --trace-limit-mb")
            self._file.write(line)
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        # Pruning looks at every trace, so a process that writes many does it once for each fiftieth of the limit.
        key = self.path.parent, self._limit
        _unpruned[key] = _unpruned.get(key, self._limit) + self._limit - self._room + self.besides
        if _unpruned[key] > self._limit / 50:
            _unpruned[key] = 0
            prune(self._limit)


def trouble(file: TraceFile | None, error: OSError) -> str:
    return f"The trace {'ends here' if file else 'was not written'}: {error.strerror or error}."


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
        self._early.append(codec.line(event))
        if not self._file and not isinstance(event, Prompt | Failed):
            return None
        try:
            if not self._file:
                self._file = TraceFile(self._recording.request.settings, codec.header(self._recording.request))
                self._recording.trace = self._file.path
                self._file.besides = sum(len(image.data) for image in self._recording.request.images)
                images.keep(self._file.path, self._recording)
            self._file.append(self._early)
            self._early = []
        except OSError as error:
            self._active = False
            return trouble(self._file, error)
        return None

    def close(self) -> None:
        if self._file:
            with suppress(OSError), closing(self._file):
                if self._active:
                    self._file.append(map(codec.line, self._recording.findings))
                images.keep(self._file.path, self._recording)


def keep_verdict(recording: Recording, verdict: dict[str, Any]) -> bool:
    """As a last line of its trace, if that can be written. The latest counts."""
    recording.verdict, kept = verdict, False
    with suppress(OSError):
        if recording.trace and recording.trace.is_file():
            with recording.trace.open("r+b") as file:
                file.seek(-1, os.SEEK_END)
                if kept := file.read(1) == b"\n":  # after half a line, it would make a cut trace a damaged one
                    file.write(_encode({"type": "verdict", **verdict}).encode() + b"\n")
            images.keep(recording.trace, recording)
    return kept


def stored() -> list[Path]:
    """The traces, newest first."""
    return sorted(paths.traces_dir().glob("[0-9]*-[0-9]*-[0-9]*-????.jsonl"), reverse=True)


def prune(limit: int) -> None:
    found = []
    for path in (*(paths.traces_dir() / images.FOLDER).glob("*"), *stored()):
        with suppress(OSError):  # another instance may be pruning too
            found.append((path.stat(), path))
    for stat, path in sorted(found, key=lambda each: -each[0].st_mtime_ns):
        if (limit := limit - stat.st_size) < 0:
            with suppress(OSError):
                path.unlink()


def find(name: str | None, kinds: tuple[str, ...] = ("reply",)) -> Path:
    """A trace by path, by part of its name, or the newest of these kinds."""
    if name and Path(name).exists():
        return Path(name)
    for path in stored():
        if kind(path) in kinds if name in (None, "last") else str(name) in path.name:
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
    *lines, last = read_text(path, SIZE_LIMIT).split("\n")
    with suppress(ValueError, RecursionError):
        lines += [last] if json.loads(last) else []
    read: list[int] = []

    def records() -> Iterator[dict[str, Any]]:
        for number in (number for number, line in enumerate(lines, 1) if line.strip()):
            read.append(number)
            yield json.loads(lines[number - 1])

    try:
        yield records()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError, StopIteration):
        raise InputError(f"{path} is damaged at line {read[-1]}" if read[1:] else f"{path} is not {what}") from None


def load(path: Path) -> Recording:
    """Feed a trace's events again."""
    with reading(path, "a Tokenglass trace") as records:
        recording = _begin(path, next(records))
        for record in records:
            if event := codec.event(record):
                recording.add(event)
            elif record["type"] == "verdict":
                recording.verdict = codec.verdict(record)
    recording.earlier_images = images.earlier(path, recording)
    if not recording.done and recording.error is None:
        recording.add(Failed(CUT_SHORT, "other"))
    return recording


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
