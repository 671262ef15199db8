"""Deleting traces: on request, with their conversation, and to keep within --trace-limit-mb."""

import json
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tokenglass.configs import InputError, paths
from tokenglass.diagnostics.traces import images
from tokenglass.diagnostics.traces.folder import Outline, outline, stored
from tokenglass.engine import tiles
from tokenglass.engine.conversations.store import Store

# Shares of the limit.
_PRUNED_TO = 0.9  # pruning reads every trace, so it must not be due again at once
_RECENT = 0.1  # the newest traces go last, however clean, so that `why` has them

_ORPHAN_SECONDS = 60  # after which an image that no trace names is no longer waiting for its trace


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # another instance may be deleting too
        return 0


def _image_files() -> list[Path]:
    folder = paths.traces_dir() / images.FOLDER
    return list(folder.glob("*"))


class _Folder:
    """The stored traces, newest first, and their images. An image goes with the last trace that needs it."""

    def __init__(self) -> None:
        self.traces = [outline(path) for path in stored()]
        self._image_files = {file.name[: tiles.KEY_DIGITS]: file for file in _image_files()}
        self._references: Counter[str] = Counter()  # how many traces need each image
        for trace in self.traces:
            self._references.update(trace.images)
        trace_bytes = sum(trace.size for trace in self.traces)
        image_bytes = sum(map(_size, self._image_files.values()))
        self.size = trace_bytes + image_bytes

    def newest(self, room: float) -> list[Outline]:
        """As many of the newest traces as fit in `room` bytes with their images, and at least one."""
        counted_images: set[str] = set()
        for index, trace in enumerate(self.traces):
            new_images = self._stored_images(trace) - counted_images
            counted_images |= new_images
            room -= trace.size + sum(_size(self._image_files[key]) for key in new_images)
            if room < 0:
                return self.traces[: max(1, index)]
        return self.traces

    def delete(self, trace: Outline) -> None:
        """Delete a trace, and the images that no other needs. Raises OSError."""
        self._unlink(trace.path)
        self._references.subtract(trace.images)
        for key in self._stored_images(trace):
            if not self._references[key]:
                file = self._image_files.pop(key)
                self._unlink(file)

    def delete_unused_images(self) -> None:
        """Delete the images that no trace names, unless they are so new that their trace may still come."""
        for key, file in self._image_files.items():
            if self._references[key]:
                continue
            with suppress(OSError):
                if file.stat().st_mtime < time.time() - _ORPHAN_SECONDS:
                    self._unlink(file)

    def _stored_images(self, trace: Outline) -> set[str]:
        return trace.images & self._image_files.keys()

    def _unlink(self, path: Path) -> None:
        size = _size(path)
        path.unlink(missing_ok=True)
        self.size -= size


def _worth(trace: Outline) -> tuple[bool, bool, str]:
    """A key that sorts first the trace that is least worth keeping."""
    was_judged = trace.has_verdict or bool(trace.findings)
    return was_judged, trace.failed, trace.path.name  # a name starts with its time


def _eviction_order(folder: _Folder, limit: int) -> list[Outline]:
    """Clean traces, then failed ones, then those with a finding or a verdict, each oldest first.

    The recent ones come after all the others, and the very newest never goes.
    """
    recent = folder.newest(limit * _RECENT)
    older = folder.traces[len(recent) :]
    return sorted(older, key=_worth) + sorted(recent[1:], key=_worth)


def prune(limit: int) -> None:
    """Bring the traces and their images under `limit` bytes."""
    files = stored() + _image_files()
    if sum(map(_size, files)) <= limit:
        return
    folder = _Folder()
    folder.delete_unused_images()
    for trace in _eviction_order(folder, limit):
        if folder.size <= limit * _PRUNED_TO:
            return
        with suppress(OSError):
            folder.delete(trace)


def delete(wanted: Collection[Path]) -> int:
    """Delete these stored traces, and the images that only they need. Returns how many there were."""
    folder = _Folder()
    chosen = [trace for trace in folder.traces if trace.path in wanted]
    try:
        for trace in chosen:
            folder.delete(trace)
    except OSError as error:
        raise InputError(f"cannot delete {error.filename}: {error.strerror}") from None
    folder.delete_unused_images()
    return len(chosen)


def delete_conversation(store: Store, key: str) -> int:
    """Delete a conversation and its traces, those first. Returns how many traces there were."""
    names = store.trace_names(key)  # a trace whose header names no conversation is known only by this
    trace_paths = {path for path in stored() if path.name in names or _conversation_key(path) == key}
    count = delete(trace_paths)
    store.delete(key)
    return count


def _conversation_key(path: Path) -> object:
    """The conversation that a trace's header names. None if it names none, or cannot be read."""
    with suppress(OSError, ValueError, AttributeError, RecursionError), path.open("rb") as file:
        return json.loads(file.readline()).get("conversation")
    return None
