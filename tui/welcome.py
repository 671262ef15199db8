"""What an empty conversation shows."""

from tokenglass.tui.lines import Line, cells, line
from tokenglass.tui.theme import Ink

_TIPS = (
    ("/", "commands"),
    ("Ctrl+T", "see a reply's tokens, and what else it nearly said"),
    ("F3", "watch the decode buffers and the embedding path"),
    ("F5", "ask why a reply went wrong"),
    ("Ctrl+O", "earlier conversations"),
    ("F1", "all the keys"),
)


def welcome(width: int, height: int, ink: Ink) -> list[Line]:
    """Centred in `height` rows; nothing if it does not fit."""
    pieces = zip((" Token", "glass "), (1, 2), strict=True)
    name = line(*((piece, ink.strong + ink.bands[band][1].background_style) for piece, band in pieces))
    rows = [name, line(("A chat that shows what the model is doing", ink.muted)), ()]
    rows += [line((f"{key:<8}", ink.accent), (tip, ink.muted)) for key, tip in _TIPS]
    if height < len(rows):
        return []
    left, above = line(" " * ((width - max(map(cells, rows))) // 2)), (height - len(rows) + 1) // 2
    return [*[()] * above, *(left + row for row in rows), *[()] * (height - len(rows) - above)]
