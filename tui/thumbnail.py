"""An image in the transcript, two pixels to a cell, which any terminal with colour can show."""

from functools import lru_cache

from rich.color import Color
from rich.segment import Segment
from rich.style import Style

from tokenglass.engine import Image, InputError
from tokenglass.tui.lines import Line

_UPPER_HALF_BLOCK = "▀"  # its foreground is the upper pixel, and its background the lower


@lru_cache(64)
def thumbnail(image: Image, max_columns: int, max_rows: int) -> list[Line]:
    """The image, scaled to fit so many cells. There are no rows if it cannot be read."""
    image_width, image_height = image.size
    scale = min(max_columns / image_width, 2 * max_rows / image_height)
    columns = max(1, round(image_width * scale))
    row_count = max(1, round(image_height * scale / 2))
    try:
        picture = image.pixels(4 * max_columns)
        rgb = picture.resize((columns, 2 * row_count), reducing_gap=2).tobytes()
    except InputError:
        return []

    def pixel(x: int, y: int) -> Color:
        start = 3 * (y * columns + x)
        return Color.from_rgb(*rgb[start : start + 3])

    rows = []
    for y in range(0, 2 * row_count, 2):
        styles = [Style(color=pixel(x, y), bgcolor=pixel(x, y + 1)) for x in range(columns)]
        rows.append(tuple(Segment(_UPPER_HALF_BLOCK, style) for style in styles))
    return rows
