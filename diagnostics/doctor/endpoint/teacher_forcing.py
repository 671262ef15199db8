"""The worker's job of scoring another runtime's reply under a local model.

The server's tokens are unknown, and need not be those that the tokenizer would give its text. So the job searches for
any plausible spelling of the text. A token's gap is how many nats less likely it is than the likeliest token.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tokenglass.engine import EngineError, Request
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.lab import Lab, Vocab
from tokenglass.engine.worker.sequence import Floats, Sequence

_MOST_TOKENS_BACK = 4  # how far the search may go back from a dead end
_MOST_RETRIES = 12  # without getting further into the text
_NEAR_TIE = 1.0  # nats; a token that leaves no text is assumed only if it is about the likeliest
_LONGEST_CHARACTER = 4  # bytes, in UTF-8


@dataclass
class _Position:
    """A place in the reply, and what the model expects there."""

    vocab: Vocab
    index: int  # how many tokens come before it
    before: bytes
    rest: bytes
    gaps: Floats  # of every token in the vocabulary
    chunk_end: int | None  # the byte at which the server's chunk ends

    def bytes_spelt_by(self, token: int) -> bytes:
        """The bytes that a token accounts for here. Servers trim whitespace from the start of a reply."""
        if self.is_unshown(token):
            return b""
        data = self.vocab.bytes_of(token)
        was_trimmed = not self.before and not self.rest[:1].isspace()
        return data.lstrip() if was_trimmed else data

    def is_unshown(self, token: int) -> bool:
        """Whether this is a control token that the server left out of its text, as most do."""
        return self.vocab.attribute(token, "CONTROL") and not self.rest.startswith(self.vocab.bytes_of(token))

    def end_of(self, token: int) -> int:
        """How many bytes of the reply are spelt once a token is taken here."""
        return len(self.before) + len(self.bytes_spelt_by(token))

    def fits(self, token: int) -> bool:
        """Whether the server's text is what this token, coming next, would have given."""
        data = self.bytes_spelt_by(token)
        if not self.rest:
            return self.vocab.ends_turn(token) or data.isspace()  # servers trim the end of a reply too
        if self.is_unshown(token):
            return bool(self.gaps[token] <= _NEAR_TIE) and not self.vocab.ends_turn(token)
        if not data:  # whitespace that was trimmed away counts only as the model's own first choice
            return self.index == 0 and self.gaps[token] == 0 and not self.vocab.ends_turn(token)
        return self.rest.startswith(data) or data.startswith(self.rest)

    def plausible_tokens(self, largest_gap: float) -> list[int]:
        """The tokens within this gap that fit here. The best comes last: the server's own chunk, or else the likeliest.

        A run of whitespace has many spellings, and another than the server's changes all that the model expects next.
        """
        likely = np.flatnonzero(self.gaps <= largest_gap).tolist()

        def merit(token: int) -> tuple[bool, float]:
            return self.end_of(token) == self.chunk_end, -self.gaps[token]

        return sorted(filter(self.fits, likely), key=merit)

    def longest_fit(self, tokens: Iterable[int]) -> int | None:
        """Of these tokens, the one that spells most of what comes next; between equals, the likeliest."""

        def merit(token: int) -> tuple[int, float]:
            length = min(len(self.bytes_spelt_by(token)), len(self.rest))
            return length, -self.gaps[token]

        return max(filter(self.fits, map(int, tokens)), key=merit, default=None)

    def evidence(self, token: int | None) -> dict[str, Any]:
        """Describe an implausible token here, or the next few bytes if no token spells them."""
        if token is None:
            data = self.rest[:_LONGEST_CHARACTER]
            gap = None
        else:
            data = self.vocab.bytes_of(token)
            gap = round(float(self.gaps[token]), 2)
        likeliest = int(self.gaps.argmin())
        return {
            "first_token": self.index,
            "offset": len(self.before.decode(errors="ignore")),
            "token": _whole_characters(data, self.rest),
            "expected": self.vocab.bytes_of(likeliest).decode(errors="replace"),
            "nats_behind": gap,
        }


def _whole_characters(token: bytes, rest: bytes) -> str:
    """A token's text. One that is only part of a character is shown as the reply's character."""
    return token.decode(errors="ignore") or rest.decode(errors="ignore")[:1]


class _Option(NamedTuple):
    """A token that the search may take, and where."""

    position: _Position
    token: int


class _Spelling(NamedTuple):
    gaps: list[float]  # of the tokens that spell the reply, or as much of it as is plausible
    implausible: dict[str, Any] | None  # the token at which it stops being so


def score_reply(lab: Lab, request: Request, chunks: list[str], ended: bool, largest_gap: float) -> dict[str, Any]:
    """Spell a reply to this request with tokens within `largest_gap`, and then an end token if the reply `ended`.

    `chunks` is its text, in the pieces in which it came. Returns the fields of a `reference.Score`.
    """
    with lab.sequence(request.settings) as sequence:
        prompter = Prompter(sequence.vocab, sequence.model.header.metadata)
        prompt = prompter.fit(request.messages, request.settings, sequence.size).ids
        lab.progress("Scoring under the reference")
        sequence.prefill(prompt)
        spelling = _spell(sequence, [chunk.encode() for chunk in chunks], ended=ended, largest_gap=largest_gap)
    return {"prompt_tokens": len(prompt), "gaps": spelling.gaps, "implausible": spelling.implausible}


def _spell(sequence: Sequence, chunks: list[bytes], *, ended: bool, largest_gap: float) -> _Spelling:
    """Search depth first, taking the best token that fits.

    At a dead end, as "Note" is for "Noted", the search goes back and takes another. If it gives up, it reports the
    dead end that lay furthest into the reply.
    """
    reply = b"".join(chunks)
    chunk_ends = list(accumulate(map(len, chunks)))
    prompt_length = len(sequence.tokens)
    offset = 0  # bytes of the reply that are spelt
    gaps: list[float] = []
    options: list[_Option] = []  # a stack
    previous: _Position | None = None
    furthest_dead_end = _Spelling([], None)
    furthest_offset = -1
    retries = 0
    while (offset < len(reply) or ended) and len(sequence.tokens) < sequence.size:
        chunk_end = next((end for end in chunk_ends if end > offset), None)
        position = _Position(sequence.vocab, len(gaps), reply[:offset], reply[offset:], _next_gaps(sequence), chunk_end)
        tokens = position.plausible_tokens(largest_gap)
        options = [option for option in options if position.index - option.position.index <= _MOST_TOKENS_BACK]
        options += [_Option(position, token) for token in tokens]
        if not tokens:
            if offset > furthest_offset:
                furthest_dead_end = _Spelling(gaps, _implausible_token(position, previous))
                furthest_offset = offset
                retries = 0
            if retries == _MOST_RETRIES or not options:
                return furthest_dead_end
            retries += 1

        previous, token = options.pop()
        gaps = [*gaps[: previous.index], float(previous.gaps[token])]
        if not previous.rest:  # that token ended the reply
            break
        offset = previous.end_of(token)
        sequence.seek(prompt_length + previous.index)
        sequence.decode([token])
    return _Spelling(gaps, None)


def _next_gaps(sequence: Sequence) -> Floats:
    logits = sequence.logits()
    best = logits.max()
    if not np.isfinite(best):
        raise EngineError("its logits are not finite")
    gaps: Floats = best - logits
    return gaps


def _implausible_token(dead_end: _Position, previous: _Position | None) -> dict[str, Any]:
    """Describe the token that the server most likely took at a dead end."""
    every_token = range(dead_end.vocab.size)
    if not dead_end.rest:
        return dead_end.evidence(dead_end.longest_fit(dead_end.vocab.end_tokens))
    if previous:  # the last token taken, such as a lone space, may be only the start of the implausible one
        longer = previous.longest_fit(every_token)
        if longer is not None and previous.end_of(longer) > len(dead_end.before):
            return previous.evidence(longer)
    return dead_end.evidence(dead_end.longest_fit(every_token))
