"""Drafting the next tokens with a small model."""

import numpy as np

from tokenglass.configs import InputError, Settings
from tokenglass.engine.text.prefix import common_prefix_length
from tokenglass.engine.tiles import text_only
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.sequence import Sequence

_MOST_PADDING = 128  # tokens: two sizes of a family may pad their vocabularies differently
_COMPARED_TOKEN_STEP = 7
_LEAST_SHARE_ALIKE = 0.99

# Costs and credit are counted in decode steps of the target model.
_VERIFICATION_COST = 0.25  # of one more token in a call
_MOST_CREDIT = 6.0
_MOST_DEBT = 3.0
_DEBT_AFTER_PAUSE = 1.5

# A pause is a number of proposals that are left out. Each is twice as long as the one before.
_FIRST_PAUSE = 32
_LONGEST_PAUSE = 512


def require_same_vocabulary(target: Model, draft: Model) -> None:
    """Refuse a draft model whose token ids do not mean what the target's do."""
    compared = range(0, min(target.vocab.size, draft.vocab.size), _COMPARED_TOKEN_STEP)
    alike = [token for token in compared if target.vocab.bytes_of(token) == draft.vocab.bytes_of(token)]
    same_tokens = len(alike) >= _LEAST_SHARE_ALIKE * len(compared)
    same_size = abs(target.vocab.size - draft.vocab.size) <= _MOST_PADDING
    if not (draft.generates and same_size and same_tokens):
        raise InputError(f"{draft.header.name} cannot draft for {target.header.name}: their vocabularies differ")


def draft_settings(settings: Settings, context: int) -> Settings:
    """What a draft model takes over from its target's settings."""
    return Settings(
        context=context,
        threads=settings.threads,
        threads_batch=settings.threads_batch,
        flash_attn=settings.flash_attn,
        checkpoints=0,
    )


class ModelDrafter:
    """Drafts greedily, for as long as the chance that the whole draft is accepted pays for one more token.

    It keeps count of the time that it has saved and lost, and pauses while it loses. Costs come from the files' sizes,
    never from the clock, so that a seed gives the same batches again.
    """

    def __init__(self, target: Sequence, model: Model, settings: Settings) -> None:
        self.sequence = Sequence(model, draft_settings(settings, target.size), target.cancelled)
        self._target = target
        self._step_cost = model.header.size / target.model.header.size
        self._token_cost = self._step_cost + _VERIFICATION_COST
        self._credit = 0.0
        self._pause_left = 0
        self._next_pause = _FIRST_PAUSE

    def close(self) -> None:
        self.sequence.close()

    def begin_reply(self, prompt: list[int], *, reuse: bool) -> None:
        """Forget how earlier drafts fared, and prefill the prompt. Without `reuse`, the cache starts empty."""
        if not reuse:
            self.sequence.reset()
        self._credit = 0.0
        self._pause_left = 0
        self._next_pause = _FIRST_PAUSE
        self._catch_up(prompt, outputs=0)

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow `tokens`."""
        if self._pause_left > 0:
            self._pause_left -= 1
            return []
        most = min(most, self.sequence.size - len(tokens))  # its context grows only with the target's
        if most < 1 or self._token_cost >= 1:
            return []
        self._catch_up(tokens, outputs=1)
        self.sequence.mark()
        draft = self._draft_greedily(most)
        self._pause_if_losing()
        return draft

    def report(self, drafted: int, accepted: int) -> None:
        """Learn how many tokens of the last draft were accepted. Each of those saved a step."""
        self._credit = min(self._credit + accepted - _VERIFICATION_COST * drafted, _MOST_CREDIT)
        self._pause_if_losing()

    def _catch_up(self, tokens: list[int], outputs: int) -> None:
        """Make the cache hold the text of `tokens`, with logits for the last `outputs` of them."""
        sequence = self.sequence
        highest_id = sequence.vocab.size - 1
        tokens = [min(token, highest_id) for token in text_only(tokens)]
        sequence.seek(min(common_prefix_length(tokens, sequence.tokens), len(tokens) - outputs))
        sequence.prefill(tokens[len(sequence.tokens) :], outputs)

    def _draft_greedily(self, most: int) -> list[int]:
        """Extend the small model's sequence with its likeliest tokens, and pay for each step."""
        draft: list[int] = []
        chance = 1.0  # that all of the draft is accepted, by the small model's own confidence
        while True:
            logits = self.sequence.logits()[: self._target.vocab.size]
            best = int(logits.argmax())
            chance /= float(np.exp(logits - logits[best]).sum())
            self._credit -= self._step_cost
            pays = chance > self._token_cost  # which is False for NaN too
            if not pays:
                return draft
            draft.append(best)
            next_may_pay = chance >= 2 * self._token_cost
            if len(draft) == most or self.sequence.vocab.ends_turn(best) or not next_may_pay:
                return draft
            self.sequence.decode([best])

    def _pause_if_losing(self) -> None:
        if self._credit < -_MOST_DEBT:
            self._credit = -_DEBT_AFTER_PAUSE
            self._pause_left = self._next_pause
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
