"""An image in the transcript, two pixels to a cell, which any terminal with colour can show."""

from functools import lru_cache

from rich.color import Color
from rich.segment import Segment
from rich.style import Style

from tokenglass.engine import Image, InputError
from tokenglass.tui.lines import Line


@lru_cache(64)
def thumbnail(image: Image, columns: int, rows: int) -> list[Line]:
    """Empty if the image cannot be read."""
    scale = min(columns / image.size[0], 2 * rows / image.size[1])
    width, height = max(1, round(image.size[0] * scale)), 2 * max(1, round(image.size[1] * scale / 2))
    try:
        data = image.pixels(4 * columns).resize((width, height), reducing_gap=2).tobytes()
    except InputError:
        return []
    colours = [Color.from_rgb(*data[at : at + 3]) for at in range(0, len(data), 3)]
    return [
        tuple(Segment("▀", Style(color=colours[at], bgcolor=colours[at + width])) for at in range(start, start + width))
        for start in range(0, len(colours), 2 * width)
    ]
