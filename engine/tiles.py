"""How an image stands in a list of token ids.

It enters the model as tiles of rows from the projector. Each row takes a token's place, under a negative id that names
its image and tile. So the cache, the journal and a replay treat images and text alike.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

KEY_DIGITS = 11  # of an image's SHA-256, which keeps an id inside the 53 bits that JSON readers hold
MOST_TILES = 256


def tile_id(digest: str, number: int) -> int:
    return -1 - (int(digest[:KEY_DIGITS], 16) * MOST_TILES + number)


def tile_of(token: int) -> tuple[str, int]:
    """The start of the image's digest, and the tile's number."""
    key, number = divmod(-1 - token, MOST_TILES)
    return f"{key:0{KEY_DIGITS}x}", number


def keys_in(ids: Iterable[int]) -> set[str]:
    return {tile_of(token)[0] for token in set(ids) if token < 0}


def text_only(ids: Iterable[int]) -> list[int]:
    return [token for token in ids if token >= 0]


def spans(ids: Sequence[int], size: int, start: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
    """The calls that add `ids[start:end]`: at most `size` tokens, or a whole tile, whose rows may see each other."""
    for kind, run in groupby(ids[start:end], lambda token: min(token, 0)):
        stop = start + sum(1 for _ in run)
        yield from [(start, stop)] if kind else ((at, min(at + size, stop)) for at in range(start, stop, size))
        start = stop


def outside(ids: Sequence[int], length: int) -> int:
    """`length`, or the start of the tile that it would cut."""
    while 0 < length < len(ids) and ids[length - 1] == ids[length] < 0:
        length -= 1
    return length
