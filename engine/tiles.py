"""How an image stands in a list of token ids.

It enters the model as tiles of rows from the projector. Each row takes a token's place, under a negative id that names
its image and tile, so a tile of 64 rows is the same id 64 times. That way the cache, the journal and a replay treat
images and text alike. An image is named by its key, which is the start of its SHA-256.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

KEY_DIGITS = 11  # hexadecimal digits, which keeps an id inside the 53 bits that JSON readers hold
MOST_TILES = 256


def tile_id(digest: str, number: int) -> int:
    """The id of the rows of one tile of the image that has this digest."""
    key = int(digest[:KEY_DIGITS], 16)
    return -1 - (key * MOST_TILES + number)


def tile_of(token: int) -> tuple[str, int]:
    """The image's key and the tile's number, for a negative id."""
    key, number = divmod(-1 - token, MOST_TILES)
    return f"{key:0{KEY_DIGITS}x}", number


def keys_in(ids: Iterable[int]) -> set[str]:
    """The keys of the images that have rows among these ids."""
    return {tile_of(token)[0] for token in set(ids) if token < 0}


def text_only(ids: Iterable[int]) -> list[int]:
    """The ids without the rows of images."""
    return [token for token in ids if token >= 0]


def spans(ids: Sequence[int], size: int, start: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
    """Divide `ids[start:end]` into the calls that add them, each as its start and end.

    A call is at most `size` tokens of text, or one whole tile, since a tile's rows may all see each other.
    """
    for tile, run in groupby(ids[start:end], key=lambda token: token if token < 0 else None):
        run_end = start + len(list(run))
        if tile is None:
            for at in range(start, run_end, size):
                yield at, min(at + size, run_end)
        else:
            yield start, run_end
        start = run_end


def whole_tiles_length(ids: Sequence[int], length: int) -> int:
    """The longest prefix of at most this length that cuts no tile in two."""
    while 0 < length < len(ids) and ids[length] < 0 and ids[length - 1] == ids[length]:
        length -= 1
    return length
