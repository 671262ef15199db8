"""The common prefix of two sequences."""

from collections.abc import Sequence

from tokenglass.engine.markers import pieces


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix."""
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def common_start(first: str, second: str) -> str:
    """The common prefix of two texts, without cutting a tag or a word: `<a><b>` and `<a><c>` have `<a>`."""
    first_pieces = pieces(first)
    count = common_prefix_length(first_pieces, pieces(second))
    return "".join(first_pieces[:count])
