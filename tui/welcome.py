"""What an empty conversation shows."""

from tokenglass.tui.lines import BLANK, Line, line, prefixed, width_of
from tokenglass.tui.theme import ColourScheme

_TIPS = (
    ("/", "commands"),
    ("Ctrl+T", "see a reply's tokens, and what else it nearly said"),
    ("Ctrl+S", "step the samplers, and see what they do"),
    ("F3", "watch the decode buffers and the embedding path"),
    ("F5", "ask why a reply went wrong"),
    ("Ctrl+O", "earlier conversations"),
    ("F1", "all the keys"),
)


def welcome(width: int, height: int, colours: ColourScheme) -> list[Line]:
    """The name and a few tips, centred in `height` rows. There are no rows if they do not fit."""
    rows = [_logo(colours), line(("A chat that shows what the model is doing", colours.muted)), BLANK]
    for key, tip in _TIPS:
        rows.append(line((f"{key:<8}", colours.accent), (tip, colours.muted)))
    spare_rows = height - len(rows)
    if spare_rows < 0:
        return []
    spare_columns = width - max(map(width_of, rows))
    centred = prefixed(line(" " * (spare_columns // 2)), rows)
    rows_below = spare_rows // 2
    rows_above = spare_rows - rows_below
    return [BLANK] * rows_above + centred + [BLANK] * rows_below


def _logo(colours: ColourScheme) -> Line:
    """The name as two tokens, shaded as the inspector shades a likely token and a less likely one."""
    likely = colours.bands[1].style.background_style
    less_likely = colours.bands[2].style.background_style
    return line((" Token", colours.strong + likely), ("glass ", colours.strong + less_likely))
