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

_PRUNED_TO = 0.9  # of the limit. Pruning reads every trace, so it must not be due again at once.
_RECENT = 0.1  # of the limit: the newest traces go last, however clean, so that `why` has them
_ORPHAN_AGE = 60  # seconds after which an image that no trace names is no longer waiting for its trace


def _size(path: Path) -> int:
    with suppress(OSError):  # another instance may be deleting too
        return path.stat().st_size
    return 0


def _image_files() -> list[Path]:
    return list((paths.traces_dir() / images.FOLDER).glob("*"))


class _Folder:
    """The stored traces, and their images. An image goes with the last trace that needs it."""

    def __init__(self) -> None:
        self.traces = [outline(path) for path in stored()]
        self._images = {file.name[: tiles.KEY_DIGITS]: file for file in _image_files()}
        self._users = Counter(key for trace in self.traces for key in trace.images)
        self.size = sum(trace.size for trace in self.traces) + sum(map(_size, self._images.values()))

    def newest(self, room: float) -> list[Outline]:
        """As many of the newest traces as fit in `room` with their images, and at least one."""
        counted: set[str] = set()
        for number, trace in enumerate(self.traces):
            new_images = (trace.images - counted) & self._images.keys()
            counted |= new_images
            room -= trace.size + sum(_size(self._images[key]) for key in new_images)
            if room < 0:
                return self.traces[: max(1, number)]
        return self.traces

    def delete(self, trace: Outline) -> None:
        """Raises OSError."""
        self._unlink(trace.path)
        self._users.subtract(trace.images)
        for key in trace.images & self._images.keys():
            if not self._users[key]:
                self._unlink(self._images.pop(key))

    def delete_unused_images(self) -> None:
        for key, file in self._images.items():
            with suppress(OSError):
                if not self._users[key] and file.stat().st_mtime < time.time() - _ORPHAN_AGE:
                    self._unlink(file)

    def _unlink(self, path: Path) -> None:
        size = _size(path)
        path.unlink(missing_ok=True)
        self.size -= size


def _worth(trace: Outline) -> tuple[bool, bool, str]:
    return trace.has_verdict or bool(trace.findings), trace.failed, trace.path.name  # a name starts with its time


def _eviction_order(folder: _Folder, limit: int) -> list[Outline]:
    """Clean traces, then failed ones, then those with a finding or a verdict, each oldest first.

    The recent ones come after all the others, and the very newest never goes.
    """
    recent = folder.newest(limit * _RECENT)
    older = folder.traces[len(recent) :]
    return sorted(older, key=_worth) + sorted(recent[1:], key=_worth)


def prune(limit: int) -> None:
    """Bring the traces and their images under `limit` bytes."""
    if sum(map(_size, (*stored(), *_image_files()))) <= limit:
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
    named = store.trace_names(key)  # traces from before headers named their conversation are known only so
    count = delete({path for path in stored() if path.name in named or _conversation(path) == key})
    store.delete(key)
    return count


def _conversation(path: Path) -> object:
    with suppress(OSError, ValueError, AttributeError, RecursionError), path.open("rb") as file:
        return json.loads(file.readline()).get("conversation")
    return None
