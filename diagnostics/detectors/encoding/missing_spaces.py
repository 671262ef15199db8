"""Sentences whose words run together."""

import re
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, character_at, character_before, excerpt

# Latin, Greek and Cyrillic: scripts that always put spaces between words.
_LETTER = "[A-Za-zÀ-ÖØ-öø-ɏΆ-ԯẠ-ỹ]"
_WORD = re.compile(f"{_LETTER}+")
_MANY_LETTERS = f"{_LETTER}{{16}}"
_LONG_WORD = re.compile(f"(?<!{_LETTER}){_MANY_LETTERS}|\\A{_MANY_LETTERS}")
_NEXT_LONG_WORDS = re.compile(f"(?: [^ ]*{_MANY_LETTERS}[^ ]*){{0,3}}")
_LOOKBACK = 200  # characters

# Korean, Hebrew and Arabic space their words too, and have no compounds this long.
_LONG_RUN_IN_OTHER_SCRIPTS = re.compile(r"(?:[가-힣][,.!?]?){30,}|(?:[א-תء-ي][,.،!?]?){40,}")
_DISTINCT_SHARE_OF_AN_ALPHABET = 0.9

# What rules out prose.
_CODE = re.compile(
    r"""
      [_=@\\{}<>\[\]|^~]
    | /.*/                  # a path
    | \w\(\)
    | (?<=[^#\n])\#\w       # a hashtag, and no heading
    | www\. | [a-z]\.[a-z]
    | [^\0-ԯẠ-ỹ‐-…]         # another script, or a symbol
    """,
    re.VERBOSE,
)
_CAMEL_HUMP = re.compile("[a-z][A-Z]")
_MIN_LETTERS = 28
_MIN_LETTERS_PER_WORD = 6
_MIN_LETTER_SHARE = 0.75
_MAX_CAPITAL_SHARE = 0.2
_LETTERS_PER_HUMP = 10  # with more humps than this, it is an identifier

# What shows prose.
_ENGLISH_PIECE = re.compile(
    "[Tt]he|and|[Yy]ou|that|with|[Tt]his|for|have|from|are|was|will|can|not|which|when|what|how|into|about"
    "|would|isa|of|ing[ait]|ed(?:to|in|by|on)|to(?:be|get|make|use|help)|[Ii]tis"
)
_GLUED_OPENER = re.compile("(?:The|This|It|I|You|We|Here|There|Yes,|No,|Sure[,!])[a-zA-Z'’]")
_LINKING_WORD = re.compile("is|was|in|to|on")
_GLUED_CLAUSES = re.compile(rf"{_LETTER}{{3}}(?:,|[.!?:]\n*(?![a-z])){_LETTER}{{2}}")
_ONCE_PER_WORD = re.compile("[άέήίόύώẠ-ỹ]")  # the accent of Greek, the tone of Vietnamese
_MIN_ACCENTS_IN_ONE_WORD = 4
_MIN_LETTERS_IN_CLAUSES = 45
_LETTERS_PER_LONG_WORD = 11  # below this average, only a line of English counts
_LETTERS_PER_LIST_ITEM = 22  # shorter lines are a list
_LETTERS_PER_ENGLISH_PIECE = 30
# Distinct English pieces that are needed.
_PIECES_IN_A_SENTENCE = 2
_PIECES_AMONG_SHORT_WORDS = 3
_PIECES_IN_A_FRAGMENT = 4


class MissingSpaces(Detector):
    """Finds long runs of letters that are sentences, and not compounds, identifiers or sequences."""

    kind = "missing_spaces"
    cause = "Tokens were decoded one at a time by a decoder that strips the space at the start of each."
    advice = "Decode with the earlier tokens as context, or join the tokens' bytes; `tokenglass tokenize` shows them."
    explained_by = ("marker_leak", "mojibake", "repetition")

    def __init__(self) -> None:
        self._run_continues = False  # the last step's hit went on past that step

    def scan(self, window: Window) -> Iterator[Hit]:
        text = window.text
        if not text.isascii():
            yield from _runs_in_other_scripts(window)

        long_word = next(window.matches(_LONG_WORD), None)
        if long_word is None and not self._run_continues:
            return
        self._run_continues = False
        anchor = long_word.start() if long_word else window.step_start
        if window.in_code_block(anchor) or window.is_quoted(anchor):
            return
        start, end = _unspaced_span(text, anchor)
        if _runs_together(text[start:end], whole_sentences=_is_whole_sentences(text, start, end)):
            self._run_continues = end > window.step_end
            yield _hit(text, start, end)


def _hit(text: str, start: int, end: int) -> Hit:
    return Hit(start, end, f"Words run together without spaces: {excerpt(text[start:end])}.")


def _runs_in_other_scripts(window: Window) -> Iterator[Hit]:
    for match in window.matches(_LONG_RUN_IN_OTHER_SCRIPTS):
        if not _is_an_alphabet(match[0]) and not window.in_code_block(match.start()):
            yield _hit(window.text, match.start(), match.end())


def _is_an_alphabet(run: str) -> bool:
    """Whether the characters are in order, or nearly all different."""
    return list(run) == sorted(run) or len(set(run)) >= _DISTINCT_SHARE_OF_AN_ALPHABET * len(run)


def _unspaced_span(text: str, anchor: int) -> tuple[int, int]:
    """The start and end of the text around `anchor` that has no spaces, or only one here and there."""
    start = max(text.rfind(" ", 0, anchor) + 1, anchor - _LOOKBACK)
    end = text.find(" ", anchor)
    if end < 0:
        end = len(text)
    more = _NEXT_LONG_WORDS.match(text, end)
    if more and _runs_together(text[start : more.end()], whole_sentences=False):
        end = more.end()

    # The words that border a run of whole lines belong to healthy lines.
    if character_before(text, start) == " ":
        first_newline = text.find("\n", start, anchor)
        if first_newline >= 0:
            start = first_newline + 1
    if end < len(text):
        last_newline = text.rfind("\n", anchor, end)
        if last_newline > 0:
            end = last_newline
    code_block = text.find("\n```", anchor, end)
    if code_block > 0:
        end = code_block
    return start, end


def _is_whole_sentences(text: str, start: int, end: int) -> bool:
    """Whether a span opens the text, or runs from the start of a line or a sentence to the end of a line."""
    if start <= 1:
        return True
    if character_at(text, end) == " ":
        return False
    if character_before(text, start) != " ":
        return True
    return text[start - 2] in ".!?" and text[start].isupper()


def _runs_together(text: str, *, whole_sentences: bool) -> bool:
    """Whether a text is prose without its spaces.

    Compounds, identifiers and sequences are long too, but have neither a sentence's small words nor its clauses.
    """
    words = _WORD.findall(text)
    letters = sum(map(len, words))
    if not _may_be_prose(text, letters, len(words)):
        return False
    is_sentence = whole_sentences and _is_punctuated_as_a_sentence(text)
    english_pieces = _ENGLISH_PIECE.findall(text)
    distinct_pieces = len(set(english_pieces))

    if letters < _LETTERS_PER_LONG_WORD * len(words):
        is_one_line = "\n" not in text.strip()
        return is_sentence and is_one_line and distinct_pieces >= _PIECES_AMONG_SHORT_WORDS
    if any(len(_ONCE_PER_WORD.findall(word)) >= _MIN_ACCENTS_IN_ONE_WORD for word in words):
        return True

    is_dense_with_english = len(english_pieces) >= letters / _LETTERS_PER_ENGLISH_PIECE
    if not is_sentence:
        is_list = text.count("\n") > letters / _LETTERS_PER_LIST_ITEM
        return not is_list and is_dense_with_english and distinct_pieces >= _PIECES_IN_A_FRAGMENT
    if _opens_as_english(text) and (_CAMEL_HUMP.search(text) or len(english_pieces) > 1):
        return True
    if letters >= _MIN_LETTERS_IN_CLAUSES and _GLUED_CLAUSES.search(text):
        return True
    return is_dense_with_english and distinct_pieces >= _PIECES_IN_A_SENTENCE


def _may_be_prose(text: str, letters: int, word_count: int) -> bool:
    """Whether a text is mostly long runs of lower-case letters, with no sign of code."""
    if letters < _MIN_LETTERS or letters < _MIN_LETTERS_PER_WORD * word_count:
        return False
    if letters < _MIN_LETTER_SHARE * len(text) or _CODE.search(text):
        return False
    capitals = sum(map(str.isupper, text))
    humps = len(_CAMEL_HUMP.findall(text))
    return capitals <= _MAX_CAPITAL_SHARE * letters and humps <= letters / _LETTERS_PER_HUMP


def _is_punctuated_as_a_sentence(text: str) -> bool:
    """Whether a text has a sentence's end, or is a lead-in that ends with a colon."""
    is_lead_in = text.rstrip().endswith(":") and _GLUED_OPENER.match(text) is not None
    return is_lead_in or any(mark in text for mark in ".!?")


def _opens_as_english(text: str) -> bool:
    return _GLUED_OPENER.match(text) is not None and _LINKING_WORD.search(text) is not None
