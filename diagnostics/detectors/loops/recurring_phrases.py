"""A loop that is not exact: the same few phrases, in another order or with small changes."""

import re
from collections import Counter
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.loops.repetition import SONG_TOPIC, Repetition
from tokenglass.diagnostics.detectors.window import STEP, Detector, Hit, Window, excerpt

_CLAUSE = re.compile(r"[^.!?。！？,，\n]{20,}|[\u3040-\u9fff]{8,}")
_SPANS = 400, 800  # characters, counted back from the present
_GRAM, _COPIES = 12, 5
# Shares of the text that are new. A refrain between new lines leaves about half.
_NEXT_TO_NOTHING, _LITTLE = 0.15, 0.33


class RecurringPhrases(Detector):
    kind = "repetition"
    cause, advice = Repetition.cause, Repetition.advice

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.every(4 * STEP):
            return
        for start in (window.hi - span for span in _SPANS if span <= window.hi):
            text = window.text[start : window.hi]
            if not _is_prose(text):
                continue
            grams = Counter(text[at : at + _GRAM] for at in range(len(text) - _GRAM))
            new = len(grams) / grams.total()
            phrase, copies = (Counter(_CLAUSE.findall(text)) or grams).most_common(1)[0]
            looping = new < _NEXT_TO_NOTHING or (new < _LITTLE and copies >= _COPIES)
            if (
                looping
                and _no_new_words(text)
                and not (window.fenced(start) or window.fenced(window.hi) or window.discusses(SONG_TOPIC))
            ):
                yield Hit(start, window.hi, f"{excerpt(phrase.strip())} keeps coming back, with nothing new.")


def _no_new_words(text: str) -> bool:
    """A list of like sentences names something new in each. The first and last word may be cut."""
    words = re.findall(r"[\u3040-\u9fff]|\w+", text)[1:-1]
    earlier = 2 * len(words) // 3
    return {*words[earlier:]} <= {*words[:earlier]}


def _is_prose(text: str) -> bool:
    """Tables, code, logs, verse and worked sums rightly repeat a frame around what changes."""
    if text.count(text[-_GRAM:]) < 2 and text.count(text[-3 * _GRAM : -2 * _GRAM]) < 2:  # most text ends here, cheaply
        return False
    framed = (
        len(re.findall(r"[|_{}<>\[\]\\\t\"/%=]|  |[a-z]\.[a-z]", text)) >= _COPIES
        or len({*re.findall(r"\d+", text)}) >= _COPIES
    )
    worded = len({*re.findall(r"(?<![^\W\d])[^\W\d]++(?=[ ,.])|[\u3040-\u9fff]", text.lower())}) >= _COPIES
    return (
        worded and not framed and text.count("\n") < len(text) / 60 and len(re.findall("[,.!?，。]", text)) >= _COPIES
    )
