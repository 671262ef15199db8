"""Vocabulary pieces printed without being mapped back to bytes.

A byte-level vocabulary such as GPT-2's spells a space as Ġ, a newline as Ċ, and each byte of a longer character as a
letter of its own. SentencePiece spells a space as ▁, and a byte as <0x0A>.
"""

import re
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, excerpt, topic

# One multi-byte UTF-8 character, spelt in the byte alphabet of GPT-2.
_CONTINUATION = "[¡-¬®-¿Ģ-Ń]"
MAPPED_CHARACTER = f"(?:[Â-ß]{_CONTINUATION}|[à-ï]{_CONTINUATION}{{2}}|[ð-ô]{_CONTINUATION}{{3}})"
BYTE_TOKEN = "<0x[0-9A-F]{2}>"

_ANY_MARKER = re.compile("[ĉĊĠ-Ń▁]|<0x")
_LEAK = re.compile(
    rf"""
    # Maltese and Irish have Ġ and Ċ too, but only where a capital can stand.
      (?<=[a-zà-ÿ]{{2}}) [ĠĊ]+                                      # inside a word
    | (?<=[\d.,:;!?`{{}}。！？]) [ĠĊ]+ (?![a-zà-ż]) (?![A-ZĦŻ]{{2}})  # after punctuation, and starting no word
    | [ĠĊ]+ (?=[A-Z][a-z]|\d)                                       # before a capitalised word or a number
    | [ĠĊ]{{2}} (?=[a-z])
    | (?:Ġ[a-z]+){{2,}} | (?:Ġ[a-z]+[ ]){{4,}}                      # on word after word
    | [ĠĊ]{{3,}}

    # Byte-mapped characters. Without a letter from above Latin-1 they would be mojibake. One alone must be
    # punctuation, an emoji or an accented letter.
    | (?=[¡-ô]{{1,12}}[Ģ-Ń]) (?: {MAPPED_CHARACTER}{{2,}} | (?: âĢ | ðŁ{_CONTINUATION} | Ã ) {_CONTINUATION} )

    # ▁ is also the lowest bar of a sparkline.
    | (?<=[^\W\d_]|[.,:!?]) ▁+ (?=[^\W_]) (?![\w▁]*[｜▂-█])          # between words, and in no control token
    | (?: (?<![\w▁-█]) ▁[^\W\d_]+ [.,]? [ ]? ){{2,}}                # before word after word

    # Byte tokens for a tab, a line end, or part of a character.
    | (?= <0x(?:0[9AD]|[C-F]) | (?<![ ])<0x[89AB] | <0x[89AB].>< ) (?:{BYTE_TOKEN})+
    """,
    re.VERBOSE,
)
_INDENT = re.compile(r"(?<=\n)(?:▁{2,}|Ġ{2,})(?=[!-~])")  # some vocabularies leak only their runs of spaces
_REST_OF_WORD = re.compile(r"\S*[ĠĊ▁]\w*")
_TOPIC = topic(r"tokeni[sz]|tokens?\b|bpe|sentencepiece|subword|vocabular|marker|u\+[0-9a-f]{4}|分词|トーク|токен")
_BYTES_TOPIC = topic(r"bytes?\b|hex|ascii|line feed|carriage return|newline")


class MarkerLeak(Detector):
    """Finds a tokenizer's markers in the text. In a code block, only an indent made of them counts."""

    kind = "marker_leak"
    cause = "Vocabulary pieces were joined as they are, without the decoder that maps them back to bytes."
    advice = "Check the tokenizer's decoder with `tokenglass doctor`; `tokenglass scan` prints the recovered text."

    def scan(self, window: Window) -> Iterator[Hit]:
        text = window.text
        if not _ANY_MARKER.search(text, window.step_start):
            return
        matches = [*window.matches(_INDENT), *window.matches(_LEAK)]
        for match in sorted(matches, key=re.Match.start):
            start, end = match.span()
            is_code = window.in_code_block(start) and match.re is not _INDENT
            if is_code or window.is_quoted(start):
                continue
            is_byte_token = match[0].startswith("<")
            if window.discusses(_TOPIC) or (is_byte_token and window.discusses(_BYTES_TOPIC)):
                return
            rest_of_word = _REST_OF_WORD.match(text, start)
            if rest_of_word:
                end = max(end, rest_of_word.end())
            yield Hit(start, end, f"Tokenizer markers appear in the text: {excerpt(text[start:end])}.")
            if end >= window.step_end:
                return
