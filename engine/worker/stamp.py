"""Telling whether files have changed."""

from pathlib import Path


def stamp(files: list[Path]) -> object:
    """A value that changes when one of these files is written, replaced or removed.

    Its repr goes into the names of files in the disk cache, so it stays a plain tuple.
    """
    stamps = []
    for file in files:
        if file.exists():
            stat = file.stat()
            stamps.append((file, stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return tuple(stamps)
