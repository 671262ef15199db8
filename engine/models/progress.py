"""How slow work on a model file reports back."""

from collections.abc import Callable

ReportProgress = Callable[[str, int, int], object]  # label, done, total (0 if unknown)


def silent(label: str, done: int, total: int) -> None:
    """The `ReportProgress` for a caller that shows none."""
