"""U+FFFD where a character should be."""

import re
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, character_at, character_before, topic

_REPLACEMENTS = re.compile("\ufffd+")
_ENCODING_TOPIC = topic(
    r"fffd|replacement char|utf-?8|unicode|encoding|decod|mojibake|question mark|diamond"
    "|文字化け|置換文字|乱码|替换字符|编码|кодировк"
)
_CHARACTERS_TOPIC = topic("character|symbol|glyph|font|bytes")


class ReplacementChar(Detector):
    """Finds U+FFFD, unless the reply quotes or explains it."""

    kind = "replacement_char"
    cause = "The bytes of one character were split between tokens and decoded apart, or the model wrote invalid UTF-8."
    advice = (
        "Hold token bytes back until they make a whole character. Deleting the mark loses the character; "
        "`tokenglass trace show` lists the bytes of each token."
    )
    explained_by = ("mojibake",)

    def scan(self, window: Window) -> Iterator[Hit]:
        for match in window.matches(_REPLACEMENTS):
            start, end = match.span()
            if _is_mentioned(window, start, end):
                continue
            if window.discusses(_ENCODING_TOPIC):
                return
            yield Hit(start, end, "A character was lost and shows as \ufffd (U+FFFD).")


def _is_mentioned(window: Window, start: int, end: int) -> bool:
    """Whether the marks are in no word, and are quoted, or are a single one in a reply about characters."""
    in_word = character_before(window.text, start).isalpha() or character_at(window.text, end).isalpha()
    if in_word:
        return False
    is_single = end - start == 1
    return window.is_quoted(start) or (is_single and window.discusses(_CHARACTERS_TOPIC))
