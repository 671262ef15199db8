"""The worker's job of following another runtime's reply under a local model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenglass.engine import EngineError, Request
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.lab import Lab, Vocab
from tokenglass.engine.worker.sequence import Floats

_LABEL = "Scoring under the reference"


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

    def longest(self, tokens: Iterable[int]) -> int | None:
        """The token that spells most of what comes next."""
        fitting = [token for token in map(int, tokens) if self._fits(token)]
        return max(fitting, key=lambda t: (min(len(self.piece(t)), len(self.rest)), -self.behind[t]), default=None)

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
        data, done, gaps = text.encode(), 0, list[float]()
        found = last = None
        while (done < len(data) or ended) and len(sequence.tokens) < sequence.size:
            logits = sequence.logits()
            if not np.isfinite(logits.max()):
                raise EngineError("its logits are not finite")
            place = _Place(vocab, len(gaps), data[:done], data[done:], logits.max() - logits)
            if (token := place.longest(np.flatnonzero(place.behind <= limit))) is None:
                found = _culprit(place, last)
                break
            gaps.append(float(place.behind[token]))
            if not place.rest:
                break
            done, last = done + len(place.piece(token)), place
            sequence.decode([token])
    return {"prompt_tokens": len(ids), "gaps": gaps, "implausible": found}


def _culprit(place: _Place, last: _Place | None) -> dict[str, Any]:
    """The last token taken, such as a lone space, may be only the start of the implausible one."""
    every = range(place.vocab.size)
    token = last.longest(every) if last else None
    if last and token is not None and len(place.before) < len(last.before) + len(last.piece(token)) and place.rest:
        return last.describe(token)
    return place.describe(place.longest(every if place.rest else place.vocab.enders))
