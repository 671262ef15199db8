"""Work kept on disk for a saved conversation. It is only a cache: a file that is not right costs that work again.

Each conversation has a folder, with a file for each key. A file is a header and then the data. The header is the
SHA-256 of the key's `repr` and the CRC-32 of the data.
"""

import hashlib
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from tokenglass.configs import paths
from tokenglass.configs.files import replace_file

_DIGEST_BYTES = 32
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _DIGEST_BYTES + _CHECKSUM_BYTES
_PRIVATE_FOLDER_MODE = 0o700


class DiskCache:
    """One conversation's entries. The limit is for all conversations together: the least recently used go first.

    No method raises OSError. What cannot be read is absent, and what cannot be written is not kept.
    """

    def __init__(self, conversation: str, limit_mb: float = 0, *, root: Path | None = None) -> None:
        """Under another `root`, the entries need not be a conversation's, and have the limit to themselves."""
        self._folder = (root or paths.resuming_dir()) / _digest(conversation).hex()[:16]
        self._limit_bytes = limit_mb * 1e6

    @property
    def has_entries(self) -> bool:
        """Whether anything has been kept for this conversation."""
        return os.path.isdir(self._folder)

    def holds(self, key: object) -> bool:
        return os.path.isfile(self._file(key))

    def get(self, key: object) -> memoryview | None:
        """The data under a key, in a writable buffer. A damaged entry is deleted."""
        if not self.holds(key):
            return None
        try:
            return self._read(key)
        except OSError:
            return None

    def put(self, key: object, *parts: bytes | bytearray | memoryview) -> None:
        """Keep these bytes, joined, under a key. Its old entry is deleted even if they are too large to keep."""
        file = self._file(key)
        size = _HEADER_BYTES + sum(len(part) for part in parts)
        with suppress(OSError):
            file.unlink(missing_ok=True)
            if size > self._limit_bytes:
                return
            self._folder.mkdir(parents=True, exist_ok=True, mode=_PRIVATE_FOLDER_MODE)
            self._evict_down_to(self._limit_bytes - size)
            replace_file(file, _header(key, *parts), *parts, private=True)

    def discard(self, key: object) -> None:
        with suppress(OSError):
            self._file(key).unlink()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, key: object) -> Path:
        return self._folder / _digest(key).hex()[:32]

    def _read(self, key: object) -> memoryview | None:
        """`get`, for an entry that is there. Raises OSError."""
        file = self._file(key)
        size = file.stat().st_size
        if size > self._limit_bytes:
            return None
        contents = memoryview(bytearray(size))
        with file.open("rb") as opened:
            opened.readinto(contents)
        data = contents[_HEADER_BYTES:]
        if contents[:_HEADER_BYTES] != _header(key, data):
            file.unlink()
            return None
        file.touch()  # eviction goes by the time of modification
        return data

    def _evict_down_to(self, room: float) -> None:
        """Delete the least recently used entries, of any conversation, until the rest fit in `room` bytes."""
        statuses = {file: file.stat() for file in self._folder.parent.glob("*/*")}
        newest_first = sorted(statuses, key=lambda file: statuses[file].st_mtime, reverse=True)
        total = 0
        for file in newest_first:
            total += statuses[file].st_size
            if total > room:
                file.unlink()


def _digest(key: object) -> bytes:
    return hashlib.sha256(repr(key).encode()).digest()


def _header(key: object, *parts: bytes | bytearray | memoryview) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return _digest(key) + checksum.to_bytes(_CHECKSUM_BYTES)
