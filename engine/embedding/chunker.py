"""Cutting a text into chunks that fit a model.

Cuts are made in the text and each chunk is tokenized on its own, so no character is split and a chunk's vector is
the one that its text would get alone.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenglass.configs import InputError

Encode = Callable[[str], Sequence[int]]

_CHARACTERS_PER_TOKEN = 6  # a little above prose, so that the first look usually overshoots
_ZERO_WIDTH_JOINER = "\u200d"
_FIRST_SKIN_TONE = "\U0001f3fb"
_LAST_SKIN_TONE = "\U0001f3ff"

# A cut goes at the end of a match. A space stays with the word after it, as it does in BPE tokens.
_SENTENCE_END = re.compile(
    r"""
    \n\n (?!\n)                           # the end of a paragraph
    | [.!?…؟।] ["'”’)\]]* (?=\s) \n*      # a full stop and what it closes, before a space
    | [。！？]+ [」』”）]* \n*             # the same in scripts that have no spaces
    """,
    re.VERBOSE,
)
_LINE_END = re.compile(r"\n+")
_WORD_END = re.compile(r"\S(?=\s)|[、，；]")
_BOUNDARIES = (_SENTENCE_END, _LINE_END, _WORD_END)  # best first
_WORD_START = re.compile(r"(?<=\S)\s|(?<=\n)")


class Piece(NamedTuple):
    """A chunk of a text before it is embedded. Its places count characters."""

    start: int
    own_start: int  # where its own part starts: text[start:own_start] repeats the previous piece
    end: int
    ids: Sequence[int]  # of text[start:end]
    tokens: int  # in text[own_start:end]


def split(text: str, encode: Encode, room: int, overlap: int = 0) -> Iterator[Piece]:
    """Pieces of at most `room` tokens, whose own parts add up to the text. Time is linear in its length.

    Each but the first begins with up to `overlap` tokens of the one before.
    """
    previous_start = 0
    start = 0
    while start < len(text):
        repeated_tokens = overlap if start else 0
        end, ids = _longest_fit(text, encode, start, room - repeated_tokens)
        piece = Piece(start=start, own_start=start, end=end, ids=ids, tokens=len(ids))
        if repeated_tokens:
            piece = _with_overlap(text, encode, piece, previous_start, overlap)
        yield piece
        previous_start = start
        start = end


def _longest_fit(text: str, encode: Encode, start: int, room: int) -> tuple[int, Sequence[int]]:
    """The end and the ids of a piece from `start`, which fills `room` as far as a good place to cut allows."""
    # Look further until there is too much or the text ends.
    reach = room * _CHARACTERS_PER_TOKEN
    ids = encode(text[start : start + reach])
    while len(ids) <= room and start + reach < len(text):
        reach *= 2
        ids = encode(text[start : start + reach])
    end = min(start + reach, len(text))

    # Then cut back, in proportion to the excess, until it fits.
    while len(ids) > room:
        if end == start + 1:
            raise InputError(f"has a character at {start} that takes {len(ids)} tokens, and a chunk holds {room}")
        likely_length = max(1, (end - start) * room // len(ids))
        end = _best_cut(text, start, start + likely_length)
        ids = encode(text[start:end])
    return end, ids


def _best_cut(text: str, start: int, limit: int) -> int:
    """The last place of the best kind to cut in the second half of text[start:limit]."""
    half = (start + limit) // 2
    for boundary in _BOUNDARIES:
        matches = boundary.finditer(text, half, limit + 1)  # with one more character, for a pattern to look ahead at
        ends = [match.end() for match in matches if match.end() <= limit]
        if ends:
            return ends[-1]
    for position in range(limit, half, -1):
        if not _splits_cluster(text, position):
            return position
    return limit


def _splits_cluster(text: str, position: int) -> bool:
    """Whether a cut here would part a letter from its accent, or an emoji from its modifier."""
    following = text[position]
    is_mark = unicodedata.category(following).startswith("M")
    is_skin_tone = _FIRST_SKIN_TONE <= following <= _LAST_SKIN_TONE
    return is_mark or is_skin_tone or _ZERO_WIDTH_JOINER in text[position - 1 : position + 1]


def _with_overlap(text: str, encode: Encode, piece: Piece, earliest: int, overlap: int) -> Piece:
    """The piece with up to `overlap` tokens of what precedes it, reaching back no further than `earliest`."""

    def overlap_fits(start: int) -> bool:
        return len(encode(text[start : piece.own_start])) <= overlap

    first_that_fits = earliest + bisect_left(range(earliest, piece.own_start), True, key=overlap_fits)
    for start in _overlap_starts(text, first_that_fits, piece.own_start):
        ids = encode(text[start : piece.end])
        if len(ids) <= piece.tokens + overlap:  # tokens can change at the seam
            return piece._replace(start=start, ids=ids)
    return piece


def _overlap_starts(text: str, first: int, end: int) -> Iterable[int]:
    """Where in text[first:end] an overlap may start: at a word, or if there is none, at any whole character."""
    word_starts = [match.start() for match in _WORD_START.finditer(text, first, end) if match.start() < end]
    if word_starts:
        return word_starts
    return (position for position in range(first, end) if not _splits_cluster(text, position))
