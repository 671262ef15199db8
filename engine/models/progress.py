"""How slow work on a model file reports back."""

from collections.abc import Callable

Progress = Callable[[str, int, int], object]  # label, done, total (0 if unknown)


def silent(label: str, done: int, total: int) -> None:
    """The `Progress` for a caller that shows none."""
