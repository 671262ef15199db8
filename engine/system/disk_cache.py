"""Work kept on disk for a saved conversation. It is only a cache: a file that is not right costs that work again."""

import hashlib
import os
import shutil
import zlib
from contextlib import suppress
from functools import reduce
from pathlib import Path

from tokenglass.configs import paths
from tokenglass.configs.files import replace_file


class DiskCache:
    def __init__(self, conversation: str, limit_mb: float = 0) -> None:
        """The limit is for all conversations together."""
        self._folder, self._limit = paths.resuming_dir() / _digest(conversation).hex()[:16], limit_mb * 1e6

    def _file(self, key: object) -> Path:
        return self._folder / _digest(key).hex()[:32]

    @property
    def any(self) -> bool:
        return os.path.isdir(self._folder)

    def holds(self, key: object) -> bool:
        return os.path.isfile(self._file(key))

    def get(self, key: object) -> memoryview | None:
        with suppress(OSError):
            if self.holds(key) and (file := self._file(key)).stat().st_size <= self._limit:
                data = memoryview(bytearray(file.stat().st_size))
                with file.open("rb") as opened:
                    opened.readinto(data)
                if data[:36] == _seal(key, data[36:]):
                    file.touch()
                    return data[36:]
                file.unlink()
        return None

    def put(self, key: object, *parts: bytes | bytearray) -> None:
        with suppress(OSError):
            self._file(key).unlink(missing_ok=True)
            if (size := sum(map(len, parts)) + 36) <= self._limit:
                self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._prune(self._limit - size)
                replace_file(self._file(key), _seal(key, *parts), *parts, private=True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _prune(self, room: float) -> None:
        for stat, file in sorted(
            ((f.stat(), f) for f in self._folder.parent.glob("*/*")), key=lambda e: -e[0].st_mtime
        ):
            if (room := room - stat.st_size) < 0:
                file.unlink()


def _digest(key: object) -> bytes:
    return hashlib.sha256(repr(key).encode()).digest()


def _seal(key: object, *parts: bytes | bytearray | memoryview) -> bytes:
    return _digest(key) + reduce(lambda check, part: zlib.crc32(part, check), parts, 0).to_bytes(4)
