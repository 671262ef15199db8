"""Vocabulary pieces printed without being mapped back to bytes."""

import re
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, excerpt, topic

_TAIL = "[¡-¬®-¿Ģ-Ń]"
# One multi-byte UTF-8 character, spelt in the byte alphabet of GPT-2.
MAPPED_CHARACTER = f"(?:[Â-ß]{_TAIL}|[à-ï]{_TAIL}{{2}}|[ð-ô]{_TAIL}{{3}})"
BYTE_TOKEN = "<0x[0-9A-F]{2}>"

_HINT = re.compile("[ĉĊĠ-Ń▁]|<0x")
_LEAK = re.compile(
    "|".join(
        (
            # Maltese and Irish have Ġ and Ċ too, but only where a capital can stand.
            r"(?<=[a-zà-ÿ]{2})[ĠĊ]+",
            r"(?<=[\d.,:;!?`{}。！？])[ĠĊ]+(?![a-zà-ż])(?![A-ZĦŻ]{2})",
            r"[ĠĊ]+(?=[A-Z][a-z]|\d)|[ĠĊ]{2}(?=[a-z])",
            r"(?:Ġ[a-z]+){2,}|(?:Ġ[a-z]+ ){4,}|[ĠĊ]{3,}",
            # Without a letter from above Latin-1 this would be mojibake.
            rf"(?=[¡-ô]{{1,12}}[Ģ-Ń])(?:{MAPPED_CHARACTER}{{2,}}|(?:âĢ|ðŁ{_TAIL}|Ã){_TAIL})",
            # ▁ is also the lowest bar of a sparkline.
            r"(?<=[^\W\d_]|[.,:!?])▁+(?=[^\W_])(?![\w▁]*[｜▂-█])|(?:(?<![\w▁-█])▁[^\W\d_]+[.,]? ?){2,}",
            f"(?=<0x(?:0[9AD]|[C-F])|(?<! )<0x[89AB]|<0x[89AB].><)(?:{BYTE_TOKEN})+",
        )
    )
)
_INDENT = re.compile(r"(?<=\n)(?:▁{2,}|Ġ{2,})(?=[!-~])")  # some vocabularies leak only their runs of spaces
_REST_OF_WORD = re.compile(r"\S*[ĠĊ▁]\w*")
_TOPIC = topic(r"tokeni[sz]|tokens?\b|bpe|sentencepiece|subword|vocabular|marker|u\+[0-9a-f]{4}|分词|トーク|токен")
_BYTES_TOPIC = topic(r"bytes?\b|hex|ascii|line feed|carriage return|newline")


class MarkerLeak(Detector):
    kind = "marker_leak"
    cause = "Vocabulary pieces were joined as they are, without the decoder that maps them back to bytes."
    advice = "Check the tokenizer's decoder with `tokenglass doctor`; `tokenglass scan` prints the recovered text."

    def scan(self, window: Window) -> Iterator[Hit]:
        text = window.text
        if not _HINT.search(text, window.lo):
            return
        for match in sorted([*window.matches(_INDENT), *window.matches(_LEAK)], key=re.Match.start):
            start, end = match.span()
            if (window.fenced(start) and match.re is not _INDENT) or window.quoted(start):
                continue
            if window.discusses(_TOPIC) or (match[0][0] == "<" and window.discusses(_BYTES_TOPIC)):
                return
            rest = _REST_OF_WORD.match(text, start)
            end = max(end, rest.end() if rest else end)
            yield Hit(start, end, f"Tokenizer markers appear in the text: {excerpt(text[start:end])}.")
            if end >= window.hi:
                return
