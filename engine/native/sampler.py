"""llama.cpp's samplers in its default order, applied one stage at a time so that each one's effect can be seen.

Sampling runs just after the model has emptied the CPU's caches, where every numpy call is dear. So it makes few.
"""

import ctypes
import math
from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import InputError, Settings, forms
from tokenglass.engine.events import Alternative
from tokenglass.engine.native import ggml
from tokenglass.engine.native.arrays import Floats
from tokenglass.engine.native.lib import llama
from tokenglass.engine.native.vocab import Vocab

Mask = NDArray[np.bool_]  # by token id

_ALTERNATIVES = 10  # the likeliest tokens that are reported with each sample
_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])  # llama_token_data
_DRY_BREAKERS = (b"\n", b":", b'"', b"*")
_MIN_KEEP = 1  # candidates that a truncating stage must leave
_LEAST_TEMPERATURE = 1e-6  # dividing by a tinier one overflows, and it would mean greedy anyway

_COLUMNS = 512  # of the table in which `likeliest` lays the logits out
_LARGEST_SHORTLIST_TOP_K = _COLUMNS // 4
_MOST_CANDIDATES_KEPT = 512  # of any more, a sample keeps only its alternatives

# With the largest logit between these two, exp needs no shift to stay within float32.
_UNSHIFTED_LOW = -20
_UNSHIFTED_HIGH = 60
_LOWEST_SHIFTED_LOGIT = np.float32(-80)
_UNUSABLE_LOGIT = np.float32(-1e30)  # takes the place of one that is not finite


class SampledToken(NamedTuple):
    """A sampled token, and what the model and the chain made of the likeliest ones."""

    token: int
    logprob: float
    entropy: float
    non_finite: int  # logits that were NaN or +inf
    fates: dict[int, str]  # the likeliest tokens in order, each with the stages that moved or removed it
    top_logits: list[float]  # theirs, and perhaps more
    log_total: float  # the log of the softmax's denominator
    survivors: list[tuple[int, float, float]]  # the llama_token_data that the chain left: id, logit and chance
    masked: float | None = None  # the probability that a grammar removed
    allowed: int | None = None  # the number of tokens that it left

    def alternatives(self, vocab: Vocab) -> list[Alternative]:
        """The likeliest tokens, as a reply's events give them."""
        chances = {token: chance for token, _, chance in self.survivors}
        alternatives = []
        for (token, fate), logit in zip(self.fates.items(), self.top_logits, strict=False):
            text = vocab.bytes_of(token).decode(errors="backslashreplace")
            logprob = round(logit - self.log_total, 5)
            final_chance = round(chances.get(token, 0.0), 6)
            alternatives.append(Alternative(token, text, logprob, final_chance, fate))
        return alternatives


def likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, largest first."""
    if count * 2 <= _COLUMNS <= len(logits):
        # The count-th largest column maximum is a threshold that few logits pass: far cheaper than a partition.
        whole_rows = logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS)
        column_maxima = whole_rows.max(axis=0)
        column_maxima.sort()
        ids = (logits >= column_maxima[-count]).nonzero()[0]
    else:
        ids = np.arange(len(logits))
    order = (-logits[ids]).argsort(kind="stable")
    ranked: NDArray[np.intp] = ids[order[:count]]
    return ranked


class Sampler:
    """The chain of samplers for one reply. It must be closed.

    `history` is the prompt, which the penalties count as llama.cpp's own tools do. `context` limits their windows.
    """

    def __init__(self, vocab: Vocab, settings: Settings, seed: int, history: Iterable[int], context: int) -> None:
        biases = _logit_biases(vocab, settings)
        self._penalties = _penalty_stages(vocab, settings, biases, context)
        self._truncations = _truncation_stages(settings, seed)
        self._draw = _draw_stages(settings, seed)
        self._banned = _banned_tokens(vocab, settings, biases)

        # When top-k is the first stage, the tokens beyond it cannot matter, and the chain gets only a shortlist.
        self._shortlist_size = 0
        if 0 < settings.top_k <= _LARGEST_SHORTLIST_TOP_K and not self._penalties:
            self._shortlist_size = max(settings.top_k + len(self._banned), _ALTERNATIVES)

        # The stages work in place on a llama_token_data_array, whose memory is `_candidates`.
        self._candidates = np.zeros(vocab.size, _TOKEN_DATA)
        self._candidate_ids = self._candidates["id"]
        self._candidate_logits = self._candidates["logit"]
        self._candidate_chances = self._candidates["p"]
        self._candidates_pointer = self._candidates.ctypes.data_as(llama.llama_token_data_p)
        self._array = llama.llama_token_data_array(self._candidates_pointer)
        self._array_pointer = ctypes.pointer(self._array)

        self._all_ids = np.arange(vocab.size, dtype=np.int32)
        self._exponentials = np.empty(vocab.size, np.float32)  # of the latest logits
        self._exponentials_address = self._exponentials.ctypes.data
        if self._penalties:
            for token in history:
                self._accept(token)

    def close(self) -> None:
        for stage in (*self._penalties.values(), *self._truncations.values(), *self._draw):
            llama.llama_sampler_free(stage)

    def sample(self, logits: Floats, forced: int | None = None, allowed: Mask | None = None) -> SampledToken | None:
        """Draw a token, among those that are `allowed`, or take the `forced` one.

        Logits that are NaN or +inf are left out and counted. The result is None if no other is left.
        """
        top_count = self._shortlist_size or _ALTERNATIVES
        top_ids = likeliest(logits, top_count)
        top_logits = logits[top_ids].tolist()
        non_finite = 0
        totals = None
        if top_logits and _UNSHIFTED_LOW < top_logits[0] < _UNSHIFTED_HIGH:
            totals = self._log_total_and_entropy(logits)
        if totals is None:  # the rare case: some logits are extreme, or not finite
            finite = np.isfinite(logits)
            if not np.delete(finite, self._banned).any():
                return None
            non_finite = int((~(logits < np.inf)).sum())
            logits = np.where(finite, logits, _UNUSABLE_LOGIT)
            top_ids = likeliest(logits, top_count)
            top_logits = logits[top_ids].tolist()
            totals = self._shifted_log_total_and_entropy(logits, largest=top_logits[0])
        log_total, entropy = totals

        fates = self._run_chain(logits, top_ids.tolist(), top_logits, allowed)
        token = self._candidate_ids.item(self._array.selected) if forced is None else forced
        self._accept(token)

        survivors = self._candidates[: self._array.size]
        if len(survivors) > _MOST_CANDIDATES_KEPT:
            survivors = survivors[np.isin(survivors["id"], list(fates))]
        logprob = logits.item(token) - log_total
        sample = SampledToken(token, logprob, entropy, non_finite, fates, top_logits, log_total, survivors.tolist())
        if allowed is None:
            return sample
        allowed_share = float(self._exponentials @ allowed) / float(self._exponentials.sum())
        masked = round(max(0.0, 1 - allowed_share), 6)
        return sample._replace(masked=masked, allowed=int(np.count_nonzero(allowed)))

    def distribution(self) -> dict[int, float]:
        """What the last token was drawn from: the chance of each token that had one."""
        size = self._array.size
        ids = self._candidate_ids[:size].tolist()
        chances = self._candidate_chances[:size].tolist()
        return {token: chance for token, chance in zip(ids, chances, strict=True) if chance > 0}

    def chances(self) -> Floats:
        """The same distribution, as an array by token id."""
        size = self._array.size
        chances = np.zeros(len(self._all_ids), np.float32)
        chances[self._candidate_ids[:size]] = self._candidate_chances[:size]
        return chances

    def _log_total_and_entropy(self, logits: Floats) -> tuple[float, float] | None:
        """The log of the softmax's denominator, and its entropy. None if any logit is not finite."""
        ggml_can_read = (
            logits.dtype == np.float32 and len(logits) == len(self._exponentials) and logits.flags.c_contiguous
        )
        if ggml.vec_soft_max_f32 and ggml_can_read:  # exp and sum in one pass, at half the time of numpy's two
            total = ggml.vec_soft_max_f32(len(logits), self._exponentials_address, logits.ctypes.data, 0)
        else:
            total = float(np.exp(logits, out=self._exponentials).sum())
        expected_logit = float(self._exponentials @ logits) / total
        if not math.isfinite(expected_logit):
            return None
        log_total = math.log(total)
        return log_total, max(0.0, log_total - expected_logit)

    def _shifted_log_total_and_entropy(self, logits: Floats, largest: float) -> tuple[float, float]:
        """The same for finite logits of any size, by first making the largest of them zero."""
        shifted = np.maximum(logits - np.float32(largest), _LOWEST_SHIFTED_LOGIT)
        log_total, entropy = self._log_total_and_entropy(shifted) or (0, 0)
        return log_total + largest, entropy

    def _run_chain(
        self, logits: Floats, top_ids: list[int], top_logits: list[float], allowed: Mask | None
    ) -> dict[int, str]:
        """Apply every stage, and return what they did to each alternative."""
        alternatives = top_ids[:_ALTERNATIVES]
        fates = dict.fromkeys(alternatives, "")
        banned = self._banned
        if allowed is not None:
            allowed_ids = allowed.nonzero()[0]
            if len(allowed_ids) <= np.count_nonzero(allowed[banned]):
                banned = []  # the grammar allows nothing else, and it has the last word
            if self._shortlist_size:  # it is made again, since it may hold no token that is allowed
                ranked = allowed_ids[likeliest(logits[allowed_ids], self._shortlist_size)]
                top_ids = ranked.tolist()
                top_logits = logits[ranked].tolist()
            for token in alternatives:
                if not allowed[token]:
                    fates[token] = "grammar"
        for token in fates.keys() & banned:
            fates[token] = "banned"

        if self._shortlist_size:
            self._offer_shortlist(top_ids, top_logits, banned)
        else:
            self._offer_vocabulary(logits, banned, allowed)
        self._array.selected = -1
        self._array.sorted = False

        in_play = {token for token, fate in fates.items() if not fate}
        self._apply_penalties(alternatives, fates)
        self._apply_truncations(in_play, fates)
        for stage in self._draw:
            llama.llama_sampler_apply(stage, self._array_pointer)
        return fates

    def _offer_shortlist(self, ids: list[int], logits: list[float], banned: list[int]) -> None:
        """Make these tokens the candidates."""
        rows = [(token, logit, 0) for token, logit in zip(ids, logits, strict=True) if token not in banned]
        self._candidates[: len(rows)] = rows
        self._array.size = len(rows)

    def _offer_vocabulary(self, logits: Floats, banned: list[int], allowed: Mask | None) -> None:
        """Make every token a candidate, at the index of its id."""
        self._candidate_ids[:] = self._all_ids
        self._candidate_logits[:] = logits
        self._candidate_logits[banned] = -np.inf
        if allowed is not None:
            self._candidate_logits[~allowed] = -np.inf
        self._array.size = len(logits)

    def _apply_penalties(self, alternatives: list[int], fates: dict[int, str]) -> None:
        """Apply the stages that change logits. They keep the candidates' order, so an id is still an index."""
        for name, stage in self._penalties.items():
            before = self._candidate_logits[alternatives]
            llama.llama_sampler_apply(stage, self._array_pointer)
            changed = self._candidate_logits[alternatives] != before
            _add_fate(fates, compress(alternatives, changed), name)

    def _apply_truncations(self, in_play: set[int], fates: dict[int, str]) -> None:
        """Apply the stages that remove candidates. `in_play` are the alternatives whose removal is to be noted."""
        size = self._array.size
        for name, stage in self._truncations.items():
            llama.llama_sampler_apply(stage, self._array_pointer)
            new_size = self._array.size
            if new_size >= size:
                continue
            if name == "xtc":  # it removes the likeliest by moving the start of the array, so move the rest back
                self._candidates[:new_size] = self._candidates[size - new_size : size]
                self._array.data = self._candidates_pointer
            size = new_size
            removed = in_play.difference(self._candidate_ids[:size].tolist())
            _add_fate(fates, removed, name)
            in_play -= removed

    def _accept(self, token: int) -> None:
        """Add a token to the history that the penalties count."""
        for stage in self._penalties.values():
            llama.llama_sampler_accept(stage, token)


def _add_fate(fates: dict[int, str], tokens: Iterable[int], stage_name: str) -> None:
    for token in tokens:
        fates[token] += f", {stage_name}" if fates[token] else stage_name


def _logit_biases(vocab: Vocab, settings: Settings) -> dict[int, float]:
    biases = forms.biases(*settings.logit_bias)
    for token in biases:
        if token >= vocab.size:
            raise InputError(f"--logit-bias names token {token}, but the ids end at {vocab.size - 1}")
    return biases


def _banned_tokens(vocab: Vocab, settings: Settings, biases: dict[int, float]) -> list[int]:
    banned = {token for token, bias in biases.items() if bias == -math.inf}
    banned.update(vocab.suppressed)
    if settings.ignore_eos:
        banned.update(vocab.end_tokens)
    return sorted(banned)


def _window(last_n: int, context: int) -> int:
    """How many of the latest tokens a penalty counts. A negative setting means the whole context."""
    return context if last_n < 0 else min(last_n, context)


def _penalty_stages(vocab: Vocab, settings: Settings, biases: dict[int, float], context: int) -> dict[str, Any]:
    """The stages that change logits and remove no candidate, by name and in order."""
    stages = {}
    finite_biases = [llama.llama_logit_bias(token, bias) for token, bias in biases.items() if bias > -math.inf]
    if finite_biases:
        bias_array = (llama.llama_logit_bias * len(finite_biases))(*finite_biases)
        stages["logit_bias"] = llama.llama_sampler_init_logit_bias(vocab.size, len(bias_array), bias_array)

    repeat_window = _window(settings.repeat_last_n, context)
    if repeat_window and (settings.repeat_penalty != 1 or settings.frequency_penalty or settings.presence_penalty):
        stages["penalties"] = llama.llama_sampler_init_penalties(
            vocab.size, repeat_window, settings.repeat_penalty, settings.frequency_penalty, settings.presence_penalty
        )

    dry_window = _window(settings.dry_penalty_last_n, context)
    if dry_window and settings.dry_multiplier:
        breakers = (ctypes.c_char_p * len(_DRY_BREAKERS))(*_DRY_BREAKERS)
        stages["dry"] = llama.llama_sampler_init_dry(
            vocab.pointer,
            settings.dry_multiplier,
            settings.dry_base,
            settings.dry_allowed_length,
            dry_window,
            breakers,
            len(breakers),
        )

    if settings.top_n_sigma > 0:  # it truncates, but by setting logits to -inf, so the candidates stay in place
        stages["top_n_sigma"] = llama.llama_sampler_init_top_n_sigma(settings.top_n_sigma)
    return stages


def _truncation_stages(settings: Settings, seed: int) -> dict[str, Any]:
    """The stages that remove candidates, by name and in order."""
    stages = {}
    if settings.top_k:
        stages["top_k"] = llama.llama_sampler_init_top_k(settings.top_k)
    if settings.typical < 1:
        stages["typical"] = llama.llama_sampler_init_typical(settings.typical, _MIN_KEEP)
    if settings.top_p < 1:
        stages["top_p"] = llama.llama_sampler_init_top_p(settings.top_p, _MIN_KEEP)
    if settings.min_p:
        stages["min_p"] = llama.llama_sampler_init_min_p(settings.min_p, _MIN_KEEP)
    if settings.xtc_probability:
        stages["xtc"] = llama.llama_sampler_init_xtc(settings.xtc_probability, settings.xtc_threshold, _MIN_KEEP, seed)
    return stages


def _draw_stages(settings: Settings, seed: int) -> list[Any]:
    """The temperature, and the draw itself."""
    temperature = settings.temperature if settings.temperature > _LEAST_TEMPERATURE else 0.0
    return [llama.llama_sampler_init_temp(temperature), llama.llama_sampler_init_dist(seed)]
