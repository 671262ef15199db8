"""Guessing the next tokens with a small model."""

import numpy as np

from tokenglass.configs import InputError, Settings
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.tiles import text_only
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.sequence import Sequence

_PADDING = 128  # two sizes of a family may pad their vocabularies differently
_VERIFYING = 0.25  # what one more token in a call costs, in steps of the large model
_DEBT, _LONGEST_REST = 3.0, 128


def require_same_vocabulary(model: Model, draft: Model) -> None:
    sizes = model.vocab.size, draft.vocab.size
    sample = range(0, min(sizes), 7)
    alike = sum(model.vocab.bytes_of(token) == draft.vocab.bytes_of(token) for token in sample)
    if not draft.generates or abs(sizes[0] - sizes[1]) > _PADDING or alike < 0.99 * len(sample):
        raise InputError(f"{draft.header.name} cannot draft for {model.header.name}: their vocabularies differ")


class Drafter:
    """It drafts while the chance that all so far is accepted pays for one more token, and rests while it loses.

    Costs come from the files' sizes, never from the clock, so that a seed gives the same batches again.
    """

    def __init__(self, target: Sequence, model: Model, settings: Settings) -> None:
        own = Settings(context=target.size, threads=settings.threads, flash_attn=settings.flash_attn, checkpoints=0)
        self._target, self.sequence = target, Sequence(model, own, target.cancelled)
        self._step, self.close = model.header.size / target.model.header.size, self.sequence.close
        self.begin()

    def begin(self) -> None:
        self._credit, self._rest, self._next_rest = 0.0, 0, 8

    def follow(self, tokens: list[int], outputs: int = 0) -> None:
        sequence = self.sequence
        tokens = [min(token, sequence.vocab.size - 1) for token in text_only(tokens)]
        sequence.seek(min(shared(tokens, sequence.tokens), len(tokens) - outputs))
        sequence.prefill(tokens[len(sequence.tokens) :], outputs)

    def propose(self, tokens: list[int], most: int) -> list[int]:
        self._rest, sequence, draft, chance = self._rest - 1, self.sequence, list[int](), 1.0
        most = min(most, sequence.size - len(tokens))  # its context grows only with the large model's
        if self._rest >= 0 or most < 1 or self._step + _VERIFYING >= 1:
            return draft
        self.follow(tokens, 1)
        sequence.mark()
        while True:
            logits = sequence.logits()[: self._target.vocab.size]
            chance /= float(np.exp(logits - logits[best := int(logits.argmax())]).sum())
            self._credit -= self._step
            if not chance > _VERIFYING + self._step:
                break
            draft.append(best)
            if len(draft) == most or sequence.vocab.ends_turn(best) or chance < 2 * (_VERIFYING + self._step):
                break
            sequence.decode([best])
        self.report(0, 0)
        return draft

    def report(self, drafted: int, accepted: int) -> None:
        self._credit = min(self._credit + accepted - _VERIFYING * drafted, 2 * _DEBT)
        if self._credit < -_DEBT:
            self._credit, self._rest, self._next_rest = (
                -_DEBT / 2,
                self._next_rest * 4,
                min(2 * self._next_rest, _LONGEST_REST),
            )
