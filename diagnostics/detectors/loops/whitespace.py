"""Whitespace of several kinds that goes on and on, with no period. One kind alone is exact repetition."""

from collections.abc import Iterator

from tokenglass.diagnostics.detectors.loops import LoopDetector
from tokenglass.diagnostics.detectors.window import STEP, Hit, Window

_INTERVAL = 2 * STEP
_DELETE_ZERO_WIDTH = str.maketrans("", "", "\u200b\u200c\u200d\u2060\ufeff")

# Characters that make a loop. A loop seldom recovers, so less is needed at the end of the reply.
_ANYWHERE = 1000
_AT_END = 200
_AT_END_WITH_STRAY_MARKS = 400
_CHARACTERS_PER_STRAY_MARK = 25


class WhitespaceLoop(LoopDetector):
    """Finds a long run of mixed whitespace."""

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.is_due(_INTERVAL):
            return
        end = window.step_end
        text = window.text[:end]
        needed = _AT_END if window.is_last else _ANYWHERE
        if len(text) < needed:
            return
        tail = text[-needed:]
        if _is_blank(tail):
            blanks = "".join(set(tail))
            if len(blanks) > 1:
                yield Hit(len(text.rstrip(blanks)), end, "Whitespace goes on and on.")
        elif window.is_last:
            start = end - _AT_END_WITH_STRAY_MARKS
            if start >= 0 and _is_blank_but_for_stray_marks(text[start:]):
                yield Hit(start, end, "Whitespace goes on and on, with a few stray marks.")


def _is_blank(text: str) -> bool:
    return not text.translate(_DELETE_ZERO_WIDTH).strip()


def _is_blank_but_for_stray_marks(text: str) -> bool:
    """Whether a text is spaces, tabs and newlines around a few symbols. A sparse drawing is not made with tabs."""
    marks = "".join(text.split())
    if len(marks) >= len(text) / _CHARACTERS_PER_STRAY_MARK or any(map(str.isalnum, marks)):
        return False
    return " " in text and "\t" in text and "\n" in text
