"""The paths in a text that was typed, pasted or dropped on the terminal, and those that it could go on to."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress

from tokenglass.engine.text.images import SUFFIXES


def split(text: str) -> list[str]:
    """One path as it stands, or several that are quoted or escaped as for a shell."""
    with suppress(ValueError):
        if not os.path.exists(os.path.expanduser(text.strip())):
            return [each.strip("\"'") for each in shlex.split(text, posix=os.name != "nt")]
    return [text.strip()]


def dropped(text: str) -> list[str]:
    """The paths, if the text is nothing but those of images."""
    found = split(text) if len(text) < 4000 and text.strip(" \n'\"").lower().endswith(SUFFIXES) else []
    there = (each.startswith("file:") or os.path.isfile(os.path.expanduser(each)) for each in found)
    return found if all(there) and all(each.lower().endswith(SUFFIXES) for each in found) else []


def files(typed: str, _: object = None) -> Iterator[tuple[str, str]]:
    folder, slash, start = typed.rpartition("/")
    with suppress(OSError, ValueError), os.scandir(os.path.expanduser(folder + slash) or ".") as found:
        names = sorted(each.name + "/" * each.is_dir() for each in found if each.name.startswith(start))
        yield from ((folder + slash + name, "") for name in names[:200] if start or not name.startswith("."))
