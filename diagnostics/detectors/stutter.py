"""A loop with no period: a few words in any case and spacing, or whitespace of several kinds."""

import re
from collections import Counter
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.repetition import SONG_TOPIC, Repetition
from tokenglass.diagnostics.detectors.window import STEP, Detector, Hit, Window, excerpt

_WORD = re.compile(r"\b([^\W\d_]{2,20}+)([ ,.'-]{1,3})")
_AT_END, _ANYWHERE = ((24, 2), (40, 4), (60, 6)), ((80, 4),)  # so many words, of which only so many differ
_BLANK_AT_END, _BLANK = 200, 1000  # characters


class Stutter(Detector):
    kind = "repetition"
    cause, advice = Repetition.cause, Repetition.advice

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.every(4 * STEP):
            return
        text = window.text[: window.hi]
        start = len(text.rstrip())
        if len(text) - start >= (_BLANK_AT_END if window.last else _BLANK) and len({*text[start:]}) > 1:
            yield Hit(start, window.hi, "Whitespace goes on and on.")
            return
        words = list(_WORD.finditer(text + " ", max(0, len(text) - 900)))
        for count, most in _AT_END if window.last else _ANYWHERE:
            run = words[-count - 1 : -1]  # the last may be cut
            if len(run) < count or len(kinds := {word[1].lower() for word in run}) > most:
                continue
            start, end = run[0].start(), run[-1].end()
            unbroken = sum(len(word[0]) for word in run) == end - start and len(text) - end < 24
            # A list, such as of coin tosses, keeps one separator and one spelling.
            uneven = sum(times >= 3 for times in Counter(word[2] for word in run).values()) > 1
            uneven |= len({word[1] for word in run}) > len(kinds) + 1
            if unbroken and uneven and not (window.fenced(start) or window.discusses(SONG_TOPIC)):
                yield Hit(start, window.hi, f"{excerpt(text[start:end])} goes on, with no other words.")
                return
