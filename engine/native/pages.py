"""Giving back the pages of a model file whose weights llama.cpp has copied."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path


def release(path: Path) -> None:
    """llama.cpp repacks many small types for the CPU, and leaves their originals mapped, which can double the memory.

    Pages that are still used come back from the page cache. Linux only.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            name, advise = str(path.resolve()), ctypes.CDLL(None).madvise
            for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
                span, access, *_ = line.split()
                if line.endswith(f" {name}") and "w" not in access:
                    start, end = (int(address, 16) for address in span.split("-"))
                    advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
            Path("/proc/self/clear_refs").write_text("5")  # the peak of resident memory starts anew
