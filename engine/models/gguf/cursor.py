"""GGUF's value encoding, read from a file that may be cut short or hostile."""

import mmap
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
SHORT_ARRAY = 256  # longer than any per-layer list, shorter than any byte-level vocabulary
MAX_ARRAY = 1 << 22
MAX_HEADER_BYTES = 1 << 27


@dataclass(frozen=True)
class Array:
    """A long metadata array, left on disk until it is wanted."""

    file: Path
    offset: int
    kind: int
    count: int

    def __len__(self) -> int:
        return self.count

    def read(self) -> list[Any]:
        with open_cursor(self.file, self.offset) as cursor:
            return cursor.items(self.kind, self.count)


class Cursor:
    def __init__(self, path: Path, data: mmap.mmap, position: int) -> None:
        self.path = path
        self.data = data
        self.position = position

    def damaged(self, reason: str) -> InputError:
        return InputError(f"{self.path} is damaged: {reason}")

    def skip(self, size: int) -> int:
        """Move past `size` bytes and return where they start."""
        start, self.position = self.position, self.position + size
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims to be at least {self.position:,} bytes long")
        if self.position > len(self.data):
            raise truncated(self.path, f"at least {self.position:,}", len(self.data))
        return start

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.data, self.skip(count * struct.calcsize(code)))

    def integer(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def count(self, code: str, what: str, limit: int) -> int:
        if (count := self.integer(code)) > limit:
            raise self.damaged(f"it claims {count:,} {what}")
        return count

    def string(self) -> str:
        start = self.skip(self.integer("Q"))
        return self.data[start : self.position].decode(errors="replace")

    def items(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        return list(self.numbers(self._code(kind), count))

    def value(self) -> Any:
        kind = self.integer("I")
        if kind != ARRAY:
            return self.items(kind, 1)[0]
        kind, count = self.integer("I"), self.count("Q", "items in an array", MAX_ARRAY)
        if count <= SHORT_ARRAY:
            return self.items(kind, count)
        array = Array(self.path, self.position, kind, count)
        if kind == STRING:
            self._skip_strings(count)
        else:
            self.skip(count * struct.calcsize(self._code(kind)))
        return array

    def _code(self, kind: int) -> str:
        if kind not in SCALARS:
            raise self.damaged(f"unknown value type {kind} before byte {self.position:,}")
        return SCALARS[kind]

    def _skip_strings(self, count: int) -> None:
        # Nearly all the time goes here, so bounds are checked once, after the loop.
        length_at, data, end = struct.Struct("<Q").unpack_from, self.data, self.position
        try:
            for _ in range(count):
                end += length_at(data, end)[0] + 8
        except (struct.error, OverflowError):
            end += 8
        self.skip(end - self.position)


def truncated(path: Path, expected: str, actual: int) -> InputError:
    return InputError(f"{path} is truncated: expected {expected} bytes, found {actual:,}; download it again")


@contextmanager
def open_cursor(path: Path, position: int = 0) -> Iterator[Cursor]:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a directory, not a GGUF file")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file")
        if not status.st_size:
            raise InputError(f"{path} is empty")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Cursor(path, data, position)
    except FileNotFoundError:
        raise InputError(f"no such file: {path}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
