"""The worker's job of following another runtime's reply under a local model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenglass.engine import EngineError, Request
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.lab import Lab, Vocab
from tokenglass.engine.worker.sequence import Floats, Sequence

_LABEL = "Scoring under the reference"
_BACK, _TRIES = 4, 12  # how many tokens a dead end may go back, and how often


@dataclass
class _Place:
    """A position in the reply, and the reference's opinion there."""

    vocab: Vocab
    index: int
    before: bytes
    rest: bytes
    behind: Floats  # each token's nats behind the likeliest

    def piece(self, token: int) -> bytes:
        """Servers trim the start of a reply."""
        piece = self.vocab.bytes_of(token)
        return piece if self.before or self.rest[:1].isspace() else piece.lstrip()

    def fitting(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in map(int, tokens) if self._fits(token)]

    def longest(self, tokens: Iterable[int]) -> int | None:
        """The token that spells most of what comes next."""
        return max(
            self.fitting(tokens), key=lambda t: (min(len(self.piece(t)), len(self.rest)), -self.behind[t]), default=None
        )

    def _fits(self, token: int) -> bool:
        piece = self.piece(token)
        if not self.rest:  # they trim its end too
            return self.vocab.ends_turn(token) or piece.isspace()
        trimmed = not piece and self.index == 0 and self.behind[token] == 0 and not self.vocab.ends_turn(token)
        return trimmed or (bool(piece) and (self.rest.startswith(piece) or piece.startswith(self.rest)))

    def describe(self, token: int | None) -> dict[str, Any]:
        return {
            "first_token": self.index,
            "offset": len(self.before.decode(errors="ignore")),
            "token": (self.rest[:4] if token is None else self.vocab.bytes_of(token)).decode(errors="replace"),
            "expected": self.vocab.bytes_of(int(self.behind.argmin())).decode(errors="replace"),
            "nats_behind": None if token is None else round(float(self.behind[token]), 2),
        }


def follow(lab: Lab, request: Request, text: str, ended: bool, limit: float) -> dict[str, Any]:
    """Spell `text` with tokens within `limit` nats of the likeliest, until none fits.

    The server's tokens are unknown and need not be the tokenizer's, so any plausible spelling counts.
    """
    with lab.sequence(request.settings) as sequence:
        vocab = sequence.vocab
        ids = Prompter(vocab, sequence.model.header.metadata).fit(request.messages, request.settings, sequence.size).ids
        lab.progress(_LABEL)
        sequence.prefill(ids)
        gaps, found = _spell(sequence, text.encode(), ended, limit)
    return {"prompt_tokens": len(ids), "gaps": gaps, "implausible": found}


def _spell(sequence: Sequence, data: bytes, ended: bool, limit: float) -> tuple[list[float], dict[str, Any] | None]:
    """The likeliest token that fits comes first. At a dead end, as "Note" is for "Noted", others are tried."""
    start, done, furthest, tries = len(sequence.tokens), 0, -1, 0
    gaps, found, last = list[float](), None, None
    others: list[tuple[_Place, int]] = []
    while (done < len(data) or ended) and len(sequence.tokens) < sequence.size:
        logits = sequence.logits()
        if not np.isfinite(logits.max()):
            raise EngineError("its logits are not finite")
        place = _Place(sequence.vocab, len(gaps), data[:done], data[done:], logits.max() - logits)
        fitting = sorted(place.fitting(np.flatnonzero(place.behind <= limit)), key=lambda each: -place.behind[each])
        others = [each for each in others if each[0].index >= place.index - _BACK] + [(place, t) for t in fitting]
        if not fitting and done > furthest:
            furthest, found, tries = done, (list(gaps), _culprit(place, last)), 0
        if not fitting and found and ((tries := tries + 1) > _TRIES or not others):
            return found
        last, token = others.pop()
        gaps[last.index :] = [float(last.behind[token])]
        if not last.rest:
            break
        done = len(last.before) + len(last.piece(token))
        sequence.seek(start + last.index)
        sequence.decode([token])
    return gaps, None


def _culprit(place: _Place, last: _Place | None) -> dict[str, Any]:
    """The last token taken, such as a lone space, may be only the start of the implausible one."""
    every = range(place.vocab.size)
    token = last.longest(every) if last else None
    if last and token is not None and len(place.before) < len(last.before) + len(last.piece(token)) and place.rest:
        return last.describe(token)
    return place.describe(place.longest(every if place.rest else place.vocab.end_tokens))
