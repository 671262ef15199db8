"""Where two sequences part."""

from collections.abc import Sequence


def shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
