"""Underlining characters of a text that is yet to be parsed as Markdown and wrapped.

A mark that takes no room follows each such character through all of that, and is then turned into a style.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich.segment import Segment
from rich.style import Style

from tokenglass.engine.markers import THINK
from tokenglass.engine.text.parser import Part, Reasoning, Text, spell
from tokenglass.tui.lines import Line

Span = tuple[int, int]

_MARK = "\u2063"  # INVISIBLE SEPARATOR, which Markdown takes for a letter
_MARKED_RUN = re.compile(f"((?:[^{_MARK}]{_MARK})+)")


def marked_parts(parts: Sequence[Part], spans: Sequence[Span]) -> list[Part]:
    """The parts with marks in their texts and reasoning. The spans count the characters that the parts spell."""
    marked = []
    for index, part in enumerate(parts):
        start = len(spell(parts[: index + 1])) - len(str(part))
        if isinstance(part, Reasoning):
            start_marker, _ = part.markers or THINK
            start += len(start_marker)
        if isinstance(part, Text | Reasoning):
            part = replace(part, text=_marked(part.text, start, spans))
        marked.append(part)
    return marked


def _marked(text: str, offset: int, spans: Sequence[Span]) -> str:
    characters = []
    for position, character in enumerate(text, offset):
        if character == _MARK:  # the model's own, which would underline its neighbour
            continue
        characters.append(character)
        if any(start <= position < end for start, end in spans):
            characters.append(_MARK)
    return "".join(characters)


def underlined(rows: Iterable[Line], style: Style) -> list[Line]:
    """The rows without marks, and with this style on each character that had one."""
    restyled = []
    for row in rows:
        segments = []
        for segment in row:
            segments += _split_at_marks(segment, style)
        restyled.append(tuple(segments))
    return restyled


def _split_at_marks(segment: Segment, style: Style) -> list[Segment]:
    segments = []
    for piece in _MARKED_RUN.split(segment.text):
        text = piece.replace(_MARK, "")
        if _MARKED_RUN.fullmatch(piece):
            segments.append(Segment(text, (segment.style or Style()) + style))
        elif text:
            segments.append(Segment(text, segment.style))
    return segments
