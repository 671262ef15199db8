"""Giving back the pages of a model file whose weights llama.cpp has copied."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_RESET_PEAK_MEMORY = "5"  # as /proc/self/clear_refs takes it


def release(path: Path) -> None:
    """Drop this process's resident pages of a mapped file, and begin its peak of memory anew. Linux only.

    llama.cpp repacks many small types for the CPU and leaves their originals mapped, which can double the memory.
    Pages that are still used come back from the page cache.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            madvise = ctypes.CDLL(None).madvise
            for start, end in _read_only_mappings(path):
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK_MEMORY)


def _read_only_mappings(path: Path) -> Iterator[tuple[int, int]]:
    """The addresses at which each such mapping of the file starts and ends."""
    name = str(path.resolve())
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, permissions, *_ = line.split()
        if line.endswith(f" {name}") and "w" not in permissions:
            start, end = addresses.split("-")
            yield int(start, 16), int(end, 16)
