"""U+FFFD where a character should be."""

import re
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, topic

_RUN = re.compile("\ufffd+")
_TOPIC = topic(
    r"fffd|replacement char|utf-?8|unicode|encoding|decod|mojibake|question mark|diamond"
    "|文字化け|置換文字|乱码|替换字符|编码|кодировк"
)
_LOOSE_TOPIC = topic("character|symbol|glyph|font|bytes")


class ReplacementChar(Detector):
    kind = "replacement_char"
    cause = "The bytes of one character were split between tokens and decoded apart, or the model wrote invalid UTF-8."
    advice = (
        "Hold token bytes back until they make a whole character. Deleting the mark loses the character; "
        "`tokenglass trace show` lists the bytes of each token."
    )
    explained_by = ("mojibake",)

    def scan(self, window: Window) -> Iterator[Hit]:
        for match in window.matches(_RUN):
            start, end = match.span()
            in_word = window.text[start - 1 : start].isalpha() or window.text[end : end + 1].isalpha()
            if not in_word and (window.quoted(start) or (end - start == 1 and window.discusses(_LOOSE_TOPIC))):
                continue
            if window.discusses(_TOPIC):
                return
            yield Hit(start, end, "A character was lost and shows as \ufffd (U+FFFD).")
