"""Gibberish that has no loose word pieces, because it comes from a few kinds of token only.

Each rule takes a text and the index to search from, and gives the span of its evidence or None.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from tokenglass.diagnostics.detectors.gibberish import GibberishDetector
from tokenglass.diagnostics.detectors.window import Hit, Window, topic

Span = tuple[int, int]

_LOOKBACK = 256  # characters
_INTERVAL = _LOOKBACK // 2
_TOPIC = topic(
    r"pass(?:word|phrase)|secret|key|base ?[89]\d|ascii|regex|regular expr|cipher|encod|encrypt|random|salt|brainf"
    r"|mnemonic|tags|skills|words\b|vocabular|list of|names\b|prepositions|operators|punctuation|emoticon|kaomoji"
)
_SORTED_SHARE = 0.75  # of neighbours in rising order, which marks an alphabet or a word list

# Words that change script.
_NON_ASCII_WORD = re.compile(r"(?<![^\W\d_])[a-zA-Z]*[^\W\0-~][^\W\d_]*")
# Scripts by the first word of a character's Unicode name. The neutral ones mix with any other in healthy text.
_JAPANESE_SCRIPTS = ("HIRAGANA", "KATAKANA", "HALFWIDTH")
_NEUTRAL_SCRIPTS = ("", "GREEK", "MATHEMATICAL", "FULLWIDTH", "MICRO", "DOUBLE-STRUCK", "MASCULINE", "FEMININE")
_MIN_MIXTURES = 3  # distinct sets of scripts, each within one word
_MIN_SCRIPTS = 5

# Symbols. Logits that are all equal leave top-k the lowest ids, which in a byte-level vocabulary are ! to about H.
_HIGHEST_LOW_ID = "N"
_SYMBOL_RUN = re.compile(
    rf"""
      (?<![^\s]) [!-{_HIGHEST_LOW_ID}]{{30,}} (?![^\s])     # a whole word of the lowest ids
    | [!-{_HIGHEST_LOW_ID}]{{64,}}
    | [!-~]{{100,}}                                         # any ASCII without a space
    """,
    re.VERBOSE,
)
_MIN_PUNCTUATION_SHARE = 0.3
_MAX_PUNCTUATION_SHARE = 0.8
_MIN_DISTINCT_PUNCTUATION = 10
_WORD_OR_ESCAPES = re.compile(r"[a-z]{5}|\\.*\\.*\\")
_ALL_BUT_BRACKETS = re.compile(r"\\.|[^()\[\]{}]")  # an escaped bracket is no bracket
_EMPTY_BRACKETS = re.compile(r"\(\)|\[\]|\{\}")
_CLOSERS_THEN_OPENERS = re.compile(r"[)\]}]*[(\[{]*")

# Unrelated words.
_WORDS_WITHOUT_A_PAUSE = re.compile(r"(?<![^\s])(?:[A-Za-z][a-z'-]{1,24} ){28,}")
_MIN_DISTINCT_SHARE = 0.9
_MAX_SHORT_WORD = 3  # characters
_MAX_SHORT_WORD_SHARE = 0.08
_MIN_CHARACTERS_PER_WORD = 7.5

# The commonest tokens.
_SMALL_WORDS = "the|of|and|to|in|a|is|that|for|it|with|as|on"
_SMALL_WORD = re.compile(rf"\b(?:{_SMALL_WORDS})\b")
_LONG_WORD = re.compile(r"[^\W\d]{5}")
_ONLY_COMMON_TOKENS = re.compile(rf"\W*(?:(?:{_SMALL_WORDS}|[a-z\d]{{1,2}})(?:\W+|\Z))+", re.IGNORECASE)
_MAX_COMMON_WORD = 8  # characters, with its punctuation
_MIN_WORDS = 15
_MIN_COMMON_SHARE = 0.85
_BAD_JOINS = (
    re.compile(r"\b(?:the|a) (?:the|of|and|to|in|is|for|that)\b"),  # an article with no noun
    re.compile(r"\b(?:the|of|and) ?\."),
    re.compile(r"\b(?:the|of) ?,"),
    re.compile(r"[a-z]\. [a-z]"),  # a sentence with no capital
    re.compile(r",[,.]"),
    re.compile(r"(?<=[\w.] ),(?= )"),  # a space before a comma
    re.compile(r"\d\( |[ \d]-[(,]"),
    re.compile(r"\d [a-z]+ \d"),
    re.compile(r"[a-z],[a-z]"),
    re.compile(r"[a-z]  [a-z]"),
)
_MIN_SIGNS = 4
_MIN_WORDS_ALL_SMALL = 25
_MIN_SMALL_WORD_SHARE = 0.7
_MIN_COPIES_PER_SMALL_WORD = 1.5  # a list of small words names each once


class FewTokenKinds(GibberishDetector):
    """Finds text made only of mixed scripts, of symbols, of unrelated words, or of the commonest tokens."""

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.is_due(_INTERVAL):
            return
        search_start = max(0, window.step_end - _LOOKBACK)
        for find, message in _RULES:
            span = find(window.text, search_start)
            if span is None:
                continue
            start, end = span
            # Gibberish has quotation marks too, so its middle must be quoted as well as its start.
            quoted = window.is_quoted(start + 1) and window.is_quoted((start + end) // 2)
            if not (quoted or window.in_code_block(start) or window.discusses(_TOPIC)):
                yield Hit(start, end, message)


def _find_mixed_scripts(text: str, start: int) -> Span | None:
    """Words that change script, between more scripts than any bilingual text has."""
    if text.isascii():
        return None
    span_by_mixture: dict[frozenset[str], Span] = {}
    for word in _NON_ASCII_WORD.finditer(text, start):
        mixture = frozenset(filter(None, map(_script, word[0])))
        if len(mixture) > 1:
            span_by_mixture[mixture] = word.span()
    scripts = frozenset().union(*span_by_mixture)
    if len(span_by_mixture) < _MIN_MIXTURES or len(scripts) < _MIN_SCRIPTS:
        return None
    first_start, _ = min(span_by_mixture.values())
    _, last_end = max(span_by_mixture.values())
    return first_start, last_end


@lru_cache(maxsize=8192)
def _script(character: str) -> str | None:
    """The name of a letter's script. None for a neutral script, and for what is no letter."""
    if unicodedata.category(character) not in ("Lo", "Ll", "Lu"):
        return None
    name, _, _ = unicodedata.name(character, "").partition(" ")
    if name in _JAPANESE_SCRIPTS:
        return "CJK"
    return None if name in _NEUTRAL_SCRIPTS else name


def _find_symbols(text: str, start: int) -> Span | None:
    """A long run of symbols, digits and letters in no order, which is not code or a regex."""
    for match in _SYMBOL_RUN.finditer(text, start):
        run = match[0]
        if not _has_varied_punctuation(run) or _is_sorted(run):
            continue
        only_low_ids = max(run) <= _HIGHEST_LOW_ID
        if only_low_ids or not (_brackets_pair_up(run) or _WORD_OR_ESCAPES.search(run)):
            return match.span()
    return None


def _has_varied_punctuation(run: str) -> bool:
    punctuation = [character for character in run if not character.isalnum()]
    share = len(punctuation) / len(run)
    is_mixed = _MIN_PUNCTUATION_SHARE < share < _MAX_PUNCTUATION_SHARE
    return is_mixed and len(set(punctuation)) >= _MIN_DISTINCT_PUNCTUATION


def _is_sorted(run: str) -> bool:
    rising = sum(first <= second for first, second in pairwise(run))
    return rising > _SORTED_SHARE * len(run)


def _brackets_pair_up(text: str) -> bool:
    """Whether brackets nest properly, but for those that the ends of the text cut."""
    brackets = _ALL_BUT_BRACKETS.sub("", text)
    while _EMPTY_BRACKETS.search(brackets):
        brackets = _EMPTY_BRACKETS.sub("", brackets)
    return _CLOSERS_THEN_OPENERS.fullmatch(brackets) is not None


def _find_unrelated_words(text: str, start: int) -> Span | None:
    """A stream of long, distinct words. No language goes this far without a pause or a small word."""
    for match in _WORDS_WITHOUT_A_PAUSE.finditer(text, start):
        if _has_long_distinct_words(match[0]) and not _is_word_list(match[0]):
            return match.start(), match.end() - 1  # without the last space
    return None


def _has_long_distinct_words(run: str) -> bool:
    words = run.lower().split()
    short_words = [word for word in words if len(word) <= _MAX_SHORT_WORD]
    return (
        len(set(words)) > _MIN_DISTINCT_SHARE * len(words)
        and len(short_words) < _MAX_SHORT_WORD_SHARE * len(words)
        and len(run) > _MIN_CHARACTERS_PER_WORD * len(words)
    )


def _is_word_list(run: str) -> bool:
    """Whether the words are sorted, or all capitalised after the first."""
    words = run.lower().split()
    rising = sum(first < second for first, second in pairwise(words))
    if rising >= _SORTED_SHARE * len(words):
        return True
    return run.split()[1:] == run.title().split()[1:]


def _find_commonest_tokens(text: str, start: int) -> Span | None:
    """Small words, digits and punctuation, joined in several ways that neither prose nor data allows."""
    start = max(start, len(text) - _LOOKBACK)
    tail = text[start:]
    if "," not in tail or len(_LONG_WORD.findall(tail)) > 1:
        return None
    pieces = tail.split()
    words = [piece for piece in pieces if any(map(str.isalnum, piece))]
    if len(words) < max(_MIN_WORDS, len(pieces) / 2):
        return None
    common_words = [word for word in words if len(word) <= _MAX_COMMON_WORD and _ONLY_COMMON_TOKENS.fullmatch(word)]
    if len(common_words) < _MIN_COMMON_SHARE * len(words):
        return None
    signs = [pattern.search(text, start) is not None for pattern in _BAD_JOINS]
    signs.append(_repeats_small_words(_SMALL_WORD.findall(text, start), len(words)))
    return (start, len(text)) if signs.count(True) >= _MIN_SIGNS else None


def _repeats_small_words(small_words: list[str], word_count: int) -> bool:
    """Whether most of a text's words are small ones, which come more often than in a list of them."""
    return (
        word_count >= _MIN_WORDS_ALL_SMALL
        and len(small_words) >= _MIN_SMALL_WORD_SHARE * word_count
        and len(small_words) >= _MIN_COPIES_PER_SMALL_WORD * len(set(small_words))
    )


_RULES = (
    (_find_mixed_scripts, "The text changes between many scripts in the middle of words."),
    (_find_symbols, "The text is a run of symbols, digits and capitals in no order."),
    (_find_unrelated_words, "The text is a stream of unrelated words, with no grammar or punctuation."),
    (_find_commonest_tokens, "The text is only small words, digits and punctuation, in no order."),
)
