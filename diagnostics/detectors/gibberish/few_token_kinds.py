"""Gibberish that has no broken words: it comes from a few kinds of token only."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from tokenglass.diagnostics.detectors.gibberish.scrambled_pieces import ScrambledPieces
from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, topic

_REACH = 256
# Logits that are all equal leave top-k the lowest ids, which in a byte-level vocabulary are ! to about H.
_SYMBOLS = re.compile(r"(?<![^\s])[!-N]{30,}(?![^\s])|[!-N]{64,}|[!-~]{100,}")
_SALAD = re.compile(r"(?<![^\s])(?:[A-Za-z][a-z'-]{1,24} ){28,}")
_SMALL = "the|of|and|to|in|a|is|that|for|it|with|as|on"
_SMALL_WORD = re.compile(rf"\b(?:{_SMALL})\b")
_COMMONEST = re.compile(rf"\W*(?:(?:{_SMALL}|[a-z\d]{{1,2}})(?:\W+|\Z))+", re.IGNORECASE)
_JUNCTIONS = tuple(
    re.compile(pattern)
    for pattern in (
        r"\b(?:the|a) (?:the|of|and|to|in|is|for|that)\b",
        r"\b(?:the|of|and) ?\.",
        r"\b(?:the|of) ?,",
        r"[a-z]\. [a-z]",
        r",[,.]",
        r"(?<=[\w.] ),(?= )",
        r"\d\( |[ \d]-[(,]",
        r"\d [a-z]+ \d",
        r"[a-z],[a-z]",
        r"[a-z]  [a-z]",
    )
)
_NOT_ASCII = re.compile(r"(?<![^\W\d_])[a-zA-Z]*[^\W\0-~][^\W\d_]*")
_NEUTRAL = ("", "GREEK", "MATHEMATICAL", "FULLWIDTH", "MICRO", "DOUBLE-STRUCK", "MASCULINE", "FEMININE")
_TOPIC = topic(
    r"pass(?:word|phrase)|secret|key|base ?[89]\d|ascii|regex|regular expr|cipher|encod|encrypt|random|salt|brainf"
    r"|mnemonic|tags|skills|words\b|vocabular|list of|names\b|prepositions|operators|punctuation|emoticon|kaomoji"
)


class FewTokenKinds(Detector):
    kind = "gibberish"
    cause, advice, explained_by = ScrambledPieces.cause, ScrambledPieces.advice, ScrambledPieces.explained_by

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.every(_REACH // 2):
            return
        for find, message in _RULES:
            if span := find(window.text, max(0, window.hi - _REACH)):
                start, end = span
                quoted = window.quoted(start + 1) and window.quoted((start + end) // 2)  # noise has quotation marks too
                if not (window.fenced(start) or quoted or window.discusses(_TOPIC)):
                    yield Hit(start, end, message)


def _nested(text: str) -> bool:
    """Whether brackets pair up, but for those that the ends of the text cut."""
    brackets = re.sub(r"\\.|[^()\[\]{}]", "", text)
    while (shorter := re.sub(r"\(\)|\[\]|\{\}", "", brackets)) != brackets:
        brackets = shorter
    return re.fullmatch(r"[)\]}]*[(\[{]*", brackets) is not None


def _symbols(text: str, start: int) -> tuple[int, int] | None:
    for match in _SYMBOLS.finditer(text, start):
        run = match[0]
        marks = [character for character in run if not character.isalnum()]
        ordered = sum(a <= b for a, b in pairwise(run)) > 0.75 * len(run)
        mixed = 0.3 < len(marks) / len(run) < 0.8 and len(set(marks)) >= 10
        if mixed and not ordered and (max(run) <= "N" or not (_nested(run) or re.search(r"[a-z]{5}|\\.*\\.*\\", run))):
            return match.span()
    return None


def _salad(text: str, start: int) -> tuple[int, int] | None:
    """No language goes this far without a pause or a small word. A word list is usually sorted."""
    for match in _SALAD.finditer(text, start):
        words = match[0].lower().split()
        count, rising = len(words), sum(a < b for a, b in pairwise(words))
        varied = len(set(words)) > 0.9 * count and sum(len(word) <= 3 for word in words) < 0.08 * count
        if (
            varied
            and rising < 0.75 * count
            and len(match[0]) > 7.5 * count
            and match[0].split()[1:] != match[0].title().split()[1:]
        ):
            return match.start(), match.end() - 1
    return None


def _commonest(text: str, start: int) -> tuple[int, int] | None:
    """Small words, digits and punctuation, joined in several ways that neither prose nor data allows."""
    start = max(start, len(text) - _REACH)
    if "," not in text[start:] or len(re.findall("[^\\W\\d]{5}", text[start:])) > 1:
        return None
    words = text[start:].split()
    named = [word for word in words if any(map(str.isalnum, word))]
    common = sum(len(word) < 9 and bool(_COMMONEST.fullmatch(word)) for word in named)
    if len(named) < max(15, len(words) / 2) or common < 0.85 * len(named):
        return None
    # A list of small words names each once.
    small = _SMALL_WORD.findall(text, start)
    only_small = len(named) >= 25 and len(small) >= max(0.7 * len(named), 1.5 * len(set(small)))
    ways = sum(bool(each.search(text, start)) for each in _JUNCTIONS) + only_small
    return (start, len(text)) if ways >= 4 else None


def _scripts(text: str, start: int) -> tuple[int, int] | None:
    """Words that change script, between more scripts than any bilingual text has."""
    if text.isascii():
        return None
    mixed = {
        scripts: word.span()
        for word in _NOT_ASCII.finditer(text, start)
        if len(scripts := frozenset(filter(None, map(_script, word[0])))) > 1
    }
    if len(mixed) < 3 or len(frozenset().union(*mixed)) < 5:
        return None
    return min(mixed.values())[0], max(mixed.values())[1]


@lru_cache(maxsize=8192)
def _script(character: str) -> str | None:
    name = unicodedata.name(character, "").partition(" ")[0] if unicodedata.category(character) in "Lo Ll Lu" else ""
    return "CJK" if name in ("HIRAGANA", "KATAKANA", "HALFWIDTH") else None if name in _NEUTRAL else name


_RULES = (
    (_scripts, "The text changes between many scripts in the middle of words."),
    (_symbols, "The text is a run of symbols, digits and capitals in no order."),
    (_salad, "The text is a stream of unrelated words, with no grammar or punctuation."),
    (_commonest, "The text is only small words, digits and punctuation, in no order."),
)
