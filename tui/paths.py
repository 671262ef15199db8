"""File paths that were typed, pasted or dropped on the terminal, and how a half-typed one could go on."""

import os
from contextlib import suppress
from pathlib import Path

from tokenglass.configs import shell
from tokenglass.engine.text.images import SUFFIXES

_MAX_DROP_CHARACTERS = 4000
_MAX_COMPLETIONS = 200


def typed_path(text: str) -> Path:
    """The path in a command's argument, without the quotes that a terminal puts around a dropped one."""
    is_quoted = text[0] == text[-1] and text[0] in "'\""
    if is_quoted:
        text = text[1:-1]
    return Path(os.path.expanduser(text))


def split_paths(text: str) -> list[str]:
    """The paths in a text: one as it stands, or several that are quoted or escaped as for a shell."""
    whole = text.strip()
    with suppress(ValueError):
        if not os.path.exists(os.path.expanduser(whole)):
            return shell.split(text)
    return [whole]


def dropped_images(text: str) -> list[str]:
    """The paths in a text that holds nothing but the paths of images. For any other text there are none."""
    if len(text) >= _MAX_DROP_CHARACTERS or not has_image_suffix(text.strip(" \n'\"")):
        return []
    if "\0" in text:  # no path holds one, and expanding a user's name that does would raise
        return []
    paths = split_paths(text)
    for path in paths:
        is_file = path.startswith("file:") or os.path.isfile(os.path.expanduser(path))
        if not is_file or not has_image_suffix(path):
            return []
    return paths


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def is_missing_file(model: str) -> bool:
    """Whether a model is given as an absolute path where nothing is. Any other name may yet be found or downloaded."""
    return os.path.isabs(model) and not os.path.exists(model)


def complete_path(typed: str) -> list[str]:
    """The paths that begin with what was typed. A folder's ends in a slash, and hidden files need their dot typed."""
    name_start = os.path.basename(typed)
    folder = typed.removesuffix(name_start)
    try:
        with os.scandir(os.path.expanduser(folder) or ".") as entries:
            names = sorted(_listed_name(entry) for entry in entries if entry.name.startswith(name_start))
    except (OSError, ValueError):
        return []
    names = names[:_MAX_COMPLETIONS]
    if not name_start:
        names = [name for name in names if not name.startswith(".")]
    return [folder + name for name in names]


def _listed_name(entry: os.DirEntry[str]) -> str:
    return f"{entry.name}/" if entry.is_dir() else entry.name
