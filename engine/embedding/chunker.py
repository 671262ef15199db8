"""Cutting a text into chunks that fit a model.

Cuts are made in the text and each chunk is tokenized on its own, so no character is split and a chunk's vector is
the one that its text would get alone.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tokenglass.configs import InputError

Encode = Callable[[str], Sequence[int]]

_CHARACTERS_PER_TOKEN = 6  # a little above prose, so that the first look usually overshoots
# Best first. A space stays with the word after it, as it does in BPE tokens.
_BOUNDARIES = [
    re.compile(r"""\n\n(?!\n)|[.!?…؟।]["'”’)\]]*(?=\s)\n*|[。！？]+[」』”）]*\n*"""),
    re.compile(r"\n+"),
    re.compile(r"\S(?=\s)|[、，；]"),
]
_WORD_START = re.compile(r"(?<=\S)\s|(?<=\n)")


class Piece(NamedTuple):
    start: int
    own: int  # text[start:own] repeats the previous piece
    end: int
    ids: Sequence[int]  # of text[start:end]
    tokens: int  # in text[own:end]


def split(text: str, encode: Encode, room: int, overlap: int = 0) -> Iterator[Piece]:
    """Pieces of at most `room` tokens, whose own parts add up to the text. Time is linear in its length."""
    previous = own = 0
    while own < len(text):
        end, ids = _fit(text, encode, own, room - overlap if own else room)
        piece = Piece(own, own, end, ids, len(ids))
        yield _overlapped(text, encode, piece, previous, overlap) if overlap and own else piece
        previous, own = own, end


def _fit(text: str, encode: Encode, start: int, room: int) -> tuple[int, Sequence[int]]:
    reach = room * _CHARACTERS_PER_TOKEN
    while len(ids := encode(text[start : start + reach])) <= room and start + reach < len(text):
        reach *= 2
    end = min(start + reach, len(text))
    while len(ids) > room:
        if end == start + 1:
            raise InputError(f"has a character at {start} that takes {len(ids)} tokens, and a chunk holds {room}")
        end = _boundary(text, start, start + max(1, (end - start) * room // len(ids)))
        ids = encode(text[start:end])
    return end, ids


def _boundary(text: str, start: int, limit: int) -> int:
    """The best place to cut in the second half of text[start:limit]."""
    half = (start + limit) // 2
    for pattern in _BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, half, limit + 1) if match.end() <= limit]:
            return ends[-1]
    return next((at for at in range(limit, half, -1) if not _joined(text, at)), limit)


def _joined(text: str, at: int) -> bool:
    """Whether a cut here would part a letter from its accent, or an emoji from its modifier."""
    mark = unicodedata.category(text[at]).startswith("M") or "\U0001f3fb" <= text[at] <= "\U0001f3ff"
    return mark or "\u200d" in text[at - 1 : at + 1]


def _overlapped(text: str, encode: Encode, piece: Piece, earliest: int, overlap: int) -> Piece:
    """The piece with up to `overlap` tokens of what precedes it, from the start of a word if there is one."""
    starts = range(earliest, piece.own)
    start = earliest + bisect_left(starts, True, key=lambda at: len(encode(text[at : piece.own])) <= overlap)
    words = [match.start() for match in _WORD_START.finditer(text, start, piece.own) if match.start() < piece.own]
    for at in words or (at for at in range(start, piece.own) if not _joined(text, at)):
        if len(ids := encode(text[at : piece.end])) <= piece.tokens + overlap:  # tokens can change at the seam
            return piece._replace(start=at, ids=ids)
    return piece
