"""Letting the model go on from a claim's place: to finish its rivals, and to draw it anew. It runs in the worker."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenglass.diagnostics.compare.forcing import log_softmax
from tokenglass.diagnostics.why.guesses.doubt import MOST_RIVALS, Branch, Doubt, Stated
from tokenglass.diagnostics.why.guesses.guess import Rival
from tokenglass.engine import EngineError
from tokenglass.engine.text.decoder import StreamDecoder
from tokenglass.engine.text.prefix import common_prefix_length
from tokenglass.engine.worker.sequence import Floats, Sequence

DRAWS = 4
_MOST_DRAW_ATTEMPTS = 24  # one that begins with other wording is dropped, which takes no call of the model
_MOST_COMPLETIONS = MOST_RIVALS + 2  # some prove to be the claim in another spelling
_MOST_NEW_TOKENS = 8
_SEED = 0  # so that asking again gives the same answer


class _Continuation(NamedTuple):
    stated: Stated
    logprob: float  # of the new tokens that added to it


class Continuations:
    """The texts that may follow `context`, the tokens before a doubtful claim. No path is computed twice."""

    def __init__(self, sequence: Sequence, context: list[int], doubt: Doubt) -> None:
        self._sequence = sequence
        self._context = context
        self._doubt = doubt
        self._logprobs_by_path: dict[tuple[int, ...], Floats] = {}
        self._hold(context[:-1], outputs=0)
        sequence.mark()

    def _hold(self, tokens: list[int], outputs: int) -> None:
        """Make the cache hold exactly these tokens, keeping all that it can."""
        sequence = self._sequence
        kept = min(common_prefix_length(tokens, sequence.tokens), len(tokens) - outputs)
        sequence.seek(kept)
        sequence.prefill(tokens[kept:], outputs)

    def logprobs(self, path: list[int]) -> Floats:
        """The log-probabilities of the token that follows the context and then `path`."""
        key = tuple(path)
        if key not in self._logprobs_by_path:
            self._hold(self._context + path, outputs=1)
            logprobs = log_softmax(self._sequence.logits())
            if np.isnan(logprobs[0]):
                raise EngineError("the model's logits are not finite")
            self._logprobs_by_path[key] = logprobs
        return self._logprobs_by_path[key]

    def _read(self, path: list[int]) -> Stated:
        data = b"".join(map(self._sequence.vocab.bytes_of, path))
        return self._doubt.read(StreamDecoder().push(data))

    def _extend(self, start: list[int], choose: Callable[[Floats], int]) -> _Continuation:
        """Add tokens to a path until what it states is whole, or the limit is reached."""
        path = list(start)
        stated = self._read(path)
        path_logprob = 0.0
        stated_logprob = 0.0
        room = self._sequence.size - len(self._context) - len(path)
        for _ in range(min(_MOST_NEW_TOKENS, room)):
            if not stated.may_grow:
                break
            logprobs = self.logprobs(path)
            token = choose(logprobs)
            if self._sequence.vocab.ends_turn(token):
                return _Continuation(Stated(stated.text, may_grow=False), stated_logprob)
            path.append(token)
            path_logprob += float(logprobs[token])
            longer = self._read(path)
            if longer.text != stated.text:
                stated_logprob = path_logprob
            stated = longer
        return _Continuation(stated, stated_logprob)

    def complete_rivals(self) -> None:
        """Finish the doubt's likeliest branches greedily, and drop those that then state no other fact."""
        doubt = self._doubt
        kept = 0
        for branch in doubt.branches[:_MOST_COMPLETIONS]:
            if kept == MOST_RIVALS or not doubt.is_guess:
                return
            rival = self._completed(branch)
            if doubt.is_other_fact(rival.text):
                branch.rival = rival
                kept += 1
            else:
                doubt.drop(branch, rival.text)

    def _completed(self, branch: Branch) -> Rival:
        path = []
        for token in self._doubt.tokens[: branch.index]:
            path += token.ids
        if branch.alternative.id is None:
            return branch.rival
        stated, logprob = self._extend([*path, branch.alternative.id], lambda logprobs: int(logprobs.argmax()))
        return Rival(stated.text, branch.rival.probability * math.exp(logprob), whole=not stated.may_grow)

    def draw(self) -> list[str] | None:
        """Sample the claim again at temperature 1. None if the model hardly ever states such a thing here."""
        doubt = self._doubt
        random = np.random.default_rng(_SEED)

        def sample(logprobs: Floats) -> int:
            probabilities = np.exp(logprobs, dtype=np.float64)
            return int(random.choice(len(probabilities), p=probabilities / probabilities.sum()))

        draws: list[str] = []
        finished_count = 0
        for _ in range(_MOST_DRAW_ATTEMPTS):
            first_token = sample(self.logprobs([]))
            opening = self._read([first_token])
            if self._sequence.vocab.ends_turn(first_token) or self._is_wording(opening):
                continue
            text = self._extend([first_token], sample).stated.text
            finished_count += 1
            if doubt.is_same_fact(text) or doubt.is_other_fact(text):
                draws.append(text)
            if finished_count == DRAWS:
                break
        return draws or None

    def _is_wording(self, opening: Stated) -> bool:
        """Whether a first token already shows that neither the claim nor a rival follows."""
        if not opening.text:
            return not opening.may_grow
        doubt = self._doubt
        may_be_claim = doubt.claim.text.startswith(opening.text) or doubt.is_same_fact(opening.text)
        return not may_be_claim and not doubt.is_other_fact(opening.text)
