"""llama.cpp's samplers in its default order, applied one stage at a time so that each one's effect can be seen."""

import ctypes
import math
from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import InputError, Settings, forms
from tokenglass.engine.native.graph import Floats
from tokenglass.engine.native.lib import INT, POINTER, TEXT, ggml, llama
from tokenglass.engine.native.vocab import Vocab

Mask = NDArray[np.bool_]  # by token id
ALTERNATIVES = 10
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_DRY_BREAKERS = (b"\n", b":", b'"', b"*")
_COLUMNS = 512
_PLAIN = -20, 60  # with the largest logit in this range, exp needs no shift to stay within float32
# ggml's exp and sum in one pass, at half the time of numpy's two. A build that loads its CPU backend late hides it.
_EXP_SUM = "ggml_vec_soft_max_f32"
_exp_sum = (
    ggml(_EXP_SUM, ctypes.c_double, INT, POINTER, POINTER, ctypes.c_float) if hasattr(llama._lib, _EXP_SUM) else None
)


class Choice(NamedTuple):
    token: int
    logprob: float
    entropy: float
    non_finite: int
    fates: dict[int, str]  # of the likeliest tokens, in order
    logits: list[float]  # theirs
    log_total: float
    left: list[tuple[int, float, float]]  # the candidates after the chain
    masked: float | None = None  # the probability that a grammar removed
    allowed: int | None = None

    @property
    def top(self) -> list[tuple[int, float, float, str]]:
        """Each alternative's id, log-probability, chance after the chain, and fate."""
        chances = {token: chance for token, _, chance in self.left}
        return [
            (token, round(logit - self.log_total, 5), round(chances.get(token, 0.0), 6), fate)
            for (token, fate), logit in zip(self.fates.items(), self.logits, strict=False)
        ]


def likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, largest first."""
    if count * 2 <= _COLUMNS <= len(logits):
        # The count-th largest column maximum is a threshold that few logits pass: far cheaper than a partition.
        maxima = logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        maxima.sort()
        ids = (logits >= maxima[-count]).nonzero()[0]
    else:
        ids = np.arange(len(logits))
    ranked: NDArray[np.intp] = ids[(-logits[ids]).argsort(kind="stable")[:count]]
    return ranked


class Sampler:
    """`history` is the prompt, which the penalties count as llama.cpp's own tools do."""

    def __init__(self, vocab: Vocab, settings: Settings, seed: int, history: Iterable[int], context: int) -> None:
        s = settings
        window, dry_window = (context if n < 0 else min(n, context) for n in (s.repeat_last_n, s.dry_penalty_last_n))
        self._penalties: list[tuple[str, Any]] = []
        biases = forms.biases(*s.logit_bias)
        if outside := [token for token in biases if token >= vocab.size]:
            raise InputError(f"--logit-bias names token {outside[0]}, but the ids end at {vocab.size - 1}")
        if finite := [llama.llama_logit_bias(token, bias) for token, bias in biases.items() if bias > -math.inf]:
            table = (llama.llama_logit_bias * len(finite))(*finite)
            self._penalties.append(("logit_bias", llama.llama_sampler_init_logit_bias(vocab.size, len(finite), table)))
        if window and (s.repeat_penalty != 1 or s.frequency_penalty or s.presence_penalty):
            strengths = s.repeat_penalty, s.frequency_penalty, s.presence_penalty
            self._penalties.append(("penalties", llama.llama_sampler_init_penalties(vocab.size, window, *strengths)))
        if dry_window and s.dry_multiplier:
            shape = s.dry_multiplier, s.dry_base, s.dry_allowed_length, dry_window
            breakers = (TEXT * len(_DRY_BREAKERS))(*_DRY_BREAKERS)
            dry = llama.llama_sampler_init_dry(vocab.pointer, *shape, breakers, len(breakers))
            self._penalties.append(("dry", dry))
        if s.top_n_sigma > 0:
            self._penalties.append(("top_n_sigma", llama.llama_sampler_init_top_n_sigma(s.top_n_sigma)))
        self._cuts: list[tuple[str, Any]] = []
        if s.top_k:
            self._cuts.append(("top_k", llama.llama_sampler_init_top_k(s.top_k)))
        if s.typical < 1:
            self._cuts.append(("typical", llama.llama_sampler_init_typical(s.typical, 1)))
        if s.top_p < 1:
            self._cuts.append(("top_p", llama.llama_sampler_init_top_p(s.top_p, 1)))
        if s.min_p:
            self._cuts.append(("min_p", llama.llama_sampler_init_min_p(s.min_p, 1)))
        if s.xtc_probability:
            self._cuts.append(("xtc", llama.llama_sampler_init_xtc(s.xtc_probability, s.xtc_threshold, 1, seed)))
        # Dividing by a tinier temperature overflows, and it would mean greedy anyway.
        self._draw = [llama.llama_sampler_init_temp(s.temperature * (s.temperature > 1e-6))]
        self._draw.append(llama.llama_sampler_init_dist(seed))

        never = (token for token, bias in biases.items() if bias == -math.inf)
        self._banned = sorted({*never, *vocab.suppressed, *(vocab.end_tokens if s.ignore_eos else ())})
        # When top-k is the first stage, the tokens beyond it cannot matter, and the chain is spared them.
        narrow = 0 < s.top_k <= _COLUMNS // 4 and not self._penalties
        self._shortlist = max(s.top_k + len(self._banned), ALTERNATIVES) if narrow else 0
        self._all = np.arange(vocab.size, dtype=np.int32)
        self._candidates = np.zeros(vocab.size, _CANDIDATE)
        self._ids, self._logits, self._chances = (self._candidates[name] for name in ("id", "logit", "p"))
        self._data = self._candidates.ctypes.data_as(llama.llama_token_data_p)
        self._array = llama.llama_token_data_array(self._data)
        self._reference = ctypes.pointer(self._array)
        self._weights = np.empty(vocab.size, np.float32)
        self._weights_at = self._weights.ctypes.data
        for token in history if self._penalties else ():
            self._accept(token)

    def close(self) -> None:
        for sampler in [stage for _, stage in self._penalties + self._cuts] + self._draw:
            llama.llama_sampler_free(sampler)

    def sample(self, logits: Floats, forced: int | None = None, allowed: Mask | None = None) -> Choice | None:
        """Draw a token, among those that are `allowed`, or take the `forced` one.

        Logits that are NaN or +inf are left out and counted; None if no other is left.
        """
        # This runs with the CPU's caches just emptied by the model, where every numpy call is dear.
        order, non_finite = likeliest(logits, self._shortlist or ALTERNATIVES), 0
        best = logits[order].tolist()
        if not (best and _PLAIN[0] < best[0] < _PLAIN[1] and (totals := self._totals(logits))):
            usable = np.isfinite(logits)
            if not np.delete(usable, self._banned).any():
                return None
            non_finite = int((~(logits < np.inf)).sum())
            logits = np.where(usable, logits, np.float32(-1e30))
            order = likeliest(logits, self._shortlist or ALTERNATIVES)
            best = logits[order].tolist()
            log_total, entropy = self._totals(np.maximum(logits - np.float32(best[0]), np.float32(-80))) or (0, 0)
            totals = log_total + best[0], entropy
        offset, entropy = totals

        ids = order.tolist()
        fates = self._apply(logits, ids, best, allowed)
        selected = self._candidates[self._array.selected].item()[0] if forced is None else forced
        self._accept(selected)
        left = self._candidates[: self._array.size]
        if len(left) > _COLUMNS:
            left = left[np.isin(left["id"], list(fates))]
        choice = Choice(
            selected, logits.item(selected) - offset, entropy, non_finite, fates, best, offset, left.tolist()
        )
        if allowed is None:
            return choice
        masked = 1 - float(self._weights @ allowed) / float(self._weights.sum())
        return choice._replace(masked=round(max(0.0, masked), 6), allowed=int(np.count_nonzero(allowed)))

    def _totals(self, logits: Floats) -> tuple[float, float] | None:
        """The log of the softmax's denominator, and the entropy. None if any logit is not finite."""
        if _exp_sum and logits.dtype == np.float32 and len(logits) == len(self._weights) and logits.flags.c_contiguous:
            total = _exp_sum(len(logits), self._weights_at, logits.ctypes.data, 0)
        else:
            total = float(np.exp(logits, out=self._weights).sum())
        mean = float(self._weights @ logits) / total
        return (math.log(total), max(0.0, math.log(total) - mean)) if math.isfinite(mean) else None

    def chances(self) -> Floats:
        """`distribution`, by token id."""
        chances, size = np.zeros(len(self._all), np.float32), self._array.size
        chances[self._ids[:size]] = self._chances[:size]
        return chances

    def distribution(self) -> dict[int, float]:
        """What the last token was drawn from."""
        size = self._array.size
        return {i: p for i, p in zip(self._ids[:size].tolist(), self._chances[:size].tolist(), strict=True) if p > 0}

    def _apply(self, logits: Floats, ids: list[int], best: list[float], allowed: Mask | None) -> dict[int, str]:
        """Run the chain, and return what it did to each alternative. `ids` and `best` are the likeliest tokens."""
        top = ids[:ALTERNATIVES]
        fates, banned = dict.fromkeys(top, ""), self._banned
        if allowed is not None:  # before the shortlist, which may hold no token that is allowed
            kept = allowed.nonzero()[0]
            banned = banned if len(kept) > np.count_nonzero(allowed[banned]) else []  # the grammar's last word stands
            order = kept[likeliest(logits[kept], self._shortlist or 1)]
            ids, best = order.tolist(), logits[order].tolist()
            fates |= {token: "grammar" for token in top if not allowed[token]}
        if self._shortlist:
            rows = [(token, logit, 0) for token, logit in zip(ids, best, strict=True) if token not in banned]
            size = len(rows)
            self._candidates[:size] = rows
        else:
            size = len(logits)
            self._ids[:], self._logits[:] = self._all, logits
            self._logits[banned] = -np.inf
            if allowed is not None:
                self._logits[~allowed] = -np.inf
        self._array.size, self._array.selected, self._array.sorted = size, -1, False
        fates.update(dict.fromkeys(fates.keys() & banned, "banned"))
        alive = {token for token, fate in fates.items() if not fate}

        for name, stage in self._penalties:  # these keep the order, so a token's id is still its index
            before = self._logits[top]
            llama.llama_sampler_apply(stage, self._reference)
            for token in compress(top, self._logits[top] != before):
                fates[token] += f", {name}" if fates[token] else name
        for name, stage in self._cuts:
            llama.llama_sampler_apply(stage, self._reference)
            if self._array.size < size:
                if name == "xtc":  # it removes the likeliest by moving the start of the array
                    self._candidates[: self._array.size] = self._candidates[size - self._array.size : size]
                    self._array.data = self._data
                size = self._array.size
                for token in (removed := alive.difference(self._ids[:size].tolist())):
                    fates[token] += f", {name}" if fates[token] else name
                alive -= removed
        for stage in self._draw:
            llama.llama_sampler_apply(stage, self._reference)
        return fates

    def _accept(self, token: int) -> None:
        for _, stage in self._penalties:
            llama.llama_sampler_accept(stage, token)
