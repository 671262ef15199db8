"""The job behind `tokenglass diff`: two configurations or two quantisations, A and B, teacher-forced on one text."""

import math
import tempfile
from bisect import bisect_left
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import COMPARABLE_SAMPLERS, REFERENCE, Divergence, Limits, figure
from tokenglass.diagnostics.compare.layers import Departure, LayerSketcher, first_departure, relative_errors
from tokenglass.diagnostics.compare.reference import Rows, Spelling
from tokenglass.diagnostics.compare.trials import layer_noise
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import ContextFull, InputError, Settings
from tokenglass.engine.events import Notice, Offload, Step
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats, Sequence


class _RowFile:
    """Log-probabilities by position. They are kept in a file, so that memory does not grow with the text."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._row_bytes = 0

    def write(self, position: int, logprobs: Floats) -> None:
        self._row_bytes = logprobs.nbytes
        self._file.seek(position * self._row_bytes)
        self._file.write(logprobs.tobytes())

    def read(self, position: int) -> Floats:
        self._file.seek(position * self._row_bytes)
        return np.frombuffer(self._file.read(self._row_bytes), np.float32)


class _SamplerEffect(NamedTuple):
    """What the two sides' samplers leave at one position."""

    probability_moved: float
    tokens_kept_a: int
    tokens_kept_b: int


@dataclass
class _SideA:
    """What remains of A's run once its context is closed."""

    settings: Settings
    tokens: list[int]
    spelling: Spelling
    shape: tuple[int, int]  # the model's layers and width
    offload: Offload
    rows: _RowFile
    sketches: Floats
    surprisal: float  # of the whole text, in nats


@dataclass
class _SideB:
    """B's run, compared with A's."""

    offload: Offload
    divergence: Divergence
    sketches: Floats | None  # None if the models differ in depth or width
    surprisal: float
    sampler_effects: list[_SamplerEffect]  # empty if the two sides have the same samplers


def compare(lab: Lab, settings_a: Settings, settings_b: Settings, text: str, most_tokens: int) -> dict[str, Any]:
    """Run the text through A and then B, and give the keys of `diff --json`. KL is over the whole vocabulary."""
    settings_a, settings_b = _sized_for_text(lab, settings_a, settings_b, text, most_tokens)
    reference_settings = settings_a.changed(REFERENCE)
    limits = forcing.limits(lab, reference_settings)
    with tempfile.TemporaryFile() as file:
        a = _run_a(lab, settings_a, text, most_tokens, _RowFile(file))
        b = _run_b(lab, settings_b, a)
        for note in (a.offload.note, b.offload.note):
            if note:
                lab.emit(Notice(note))
        diverges = limits.exceeded(b.divergence)
        first_bad_offloaded_layer = None
        if diverges:
            first_bad_offloaded_layer = _first_bad_offloaded_layer(lab, settings_b, b.offload, a, limits)

    departure: Departure | None = None
    if b.sketches is not None:
        errors = relative_errors(a.sketches, b.sketches)
        departure = first_departure(errors, layer_noise(lab, reference_settings, a.tokens))

    divergence = b.divergence
    predicted_tokens = len(a.tokens) - 1
    different_tops = [position for position, same in divergence.same_top.items() if not same]
    return {
        "tokens": len(a.tokens),
        "diverges": diverges,
        "kl": divergence.kl_summary(),
        "top_token_agreement": round(divergence.agreement, 4),
        "perplexity": {
            "a": _perplexity(a.surprisal / predicted_tokens),
            "b": _perplexity(b.surprisal / predicted_tokens),
        },
        "first_token": limits.first(divergence) if diverges else None,
        "first_different_top_token": min(different_tops, default=None),
        "first_layer": departure.layer if departure and diverges else None,
        "first_bad_offloaded_layer": first_bad_offloaded_layer,
        "sampler": _sampler_summary(b.sampler_effects),
        "kl_by_token": [figure(divergence.kl[position]) for position in sorted(divergence.kl)],
        "error_by_layer": departure.by_layer if departure else [],
        **limits.evidence(),
    }


def _sized_for_text(lab: Lab, a: Settings, b: Settings, text: str, most_tokens: int) -> tuple[Settings, Settings]:
    """Give both sides room for up to `most_tokens` of the text. It is tokenised only if that many might not fit."""
    if lab.sized_for(a, most_tokens) == a and lab.sized_for(b, most_tokens) == b:
        return a, b
    with lab.vocabulary(a) as vocab:
        needed = min(most_tokens, len(vocab.encode(text, add_special=True)))
    return lab.sized_for(a, needed), lab.sized_for(b, needed)


def _run_a(lab: Lab, settings: Settings, text: str, most_tokens: int, row_file: _RowFile) -> _SideA:
    """Tokenise the text and run it through A, writing each position's distribution to `row_file`."""
    with lab.sequence(settings, read_graph=True) as sequence:
        model = sequence.model
        tokens = _tokens_to_compare(lab, sequence, text, most_tokens)
        sketcher = LayerSketcher(sequence, len(tokens), overwrite=False)
        side = _SideA(
            settings=settings,
            tokens=tokens,
            spelling=Spelling.of(sequence.vocab, tokens),
            shape=(model.layers, model.width),
            offload=offload.obtained(model, settings),
            rows=row_file,
            sketches=sketcher.sketches,
            surprisal=0.0,
        )
        for position, logprobs in _rows(lab, "Running A", sequence, tokens, sketcher):
            row_file.write(position, logprobs)
            side.surprisal -= float(logprobs[tokens[position + 1]])
    return side


def _tokens_to_compare(lab: Lab, sequence: Sequence, text: str, most_tokens: int) -> list[int]:
    """Tokenise the text and cut it to what is allowed and fits, saying so if the text is the user's own."""
    tokens = sequence.vocab.encode(text, add_special=True)
    if len(tokens) < 2:
        raise InputError("the text needs at least two tokens")
    limit = min(most_tokens, sequence.size)
    if len(tokens) > limit and text != PROSE:
        lab.emit(Notice(f"Comparing the first {limit} of {len(tokens)} tokens; --tokens and -c allow more."))
    return tokens[:limit]


def _run_b(lab: Lab, settings: Settings, a: _SideA) -> _SideB:
    """Run A's tokens through B, comparing each position's distribution with A's as it comes."""
    with lab.sequence(settings, read_graph=True) as sequence:
        model = sequence.model
        obtained_offload = offload.obtained(model, settings)
        if not a.spelling.matches(sequence.vocab):
            raise InputError("the two models have different vocabularies, so they cannot be compared")
        if len(a.tokens) > sequence.size:
            raise ContextFull(f"B's context of {sequence.size} cannot hold the {len(a.tokens)} tokens")
        sketcher = None
        if (model.layers, model.width) == a.shape:
            sketcher = LayerSketcher(sequence, len(a.tokens), overwrite=False)
        rows = _rows(lab, "Running B", sequence, a.tokens, sketcher)
        sampler_effects: list[_SamplerEffect] = []
        if _reshaping(a.settings) != _reshaping(settings):
            rows = _recording_sampler_effects(rows, sequence, a, settings, sampler_effects)
        divergence, surprisal = _compare_with_a(rows, a)
    sketches = sketcher.sketches if sketcher else None
    return _SideB(obtained_offload, divergence, sketches, surprisal, sampler_effects)


def _plan(sequence: Sequence, tokens: list[int]) -> list[Step]:
    """Plan calls that give logits at every position but the last, on a cache that is filled as it is in real use.

    A call gives only a few rows of logits. So each batch first enters the cache whole. Then its short stretches are run
    again from the last to the first, each on top of what the whole batch left before it.
    """
    end = len(tokens) - 1
    if sequence.ubatch <= sequence.most_outputs:
        return forcing.steps(tokens, sequence.most_outputs, end=end)
    plan = []
    for start in range(0, end, sequence.batch):
        stop = min(start + sequence.batch, end)
        whole_batch = Step(start, tokens[start:stop], outputs=0)
        plan.append(whole_batch)
        plan.extend(reversed(forcing.steps(tokens, sequence.most_outputs, start, stop)))
        if stop < end:  # the stretches cut the cache back, and the next batch builds on this one
            plan.append(whole_batch)
    return plan


def _rows(lab: Lab, label: str, sequence: Sequence, tokens: list[int], sketcher: LayerSketcher | None = None) -> Rows:
    """Yield the log-probabilities at every position but the last, not in order, and report the progress."""
    done = 0
    for step in _plan(sequence, tokens):
        lab.progress(label, done, len(tokens) - 1)
        done += step.outputs
        yield from forcing.run(sequence, [step], sketcher)


def _compare_with_a(rows: Rows, a: _SideA) -> tuple[Divergence, float]:
    """Give the divergence of these rows from A's, and their surprisal at the text."""
    kl = {}
    same_top = {}
    surprisal = 0.0
    for position, logprobs in rows:
        logprobs_a = a.rows.read(position)
        kl[position] = forcing.kl_terms(logprobs_a, logprobs)
        same_top[position] = bool(logprobs_a.argmax() == logprobs.argmax())
        surprisal -= float(logprobs[a.tokens[position + 1]])
    return Divergence("A", kl, same_top), surprisal


def _first_bad_offloaded_layer(
    lab: Lab, settings_b: Settings, offload_b: Offload, a: _SideA, limits: Limits
) -> int | None:
    """Bisect -ngl for the layer whose offload makes B diverge. None if B diverges with no layer offloaded."""

    def diverges_with(gpu_layers: int) -> bool:
        with lab.sequence(settings_b.changed(gpu_layers=gpu_layers)) as sequence:
            rows = _rows(lab, f"B with -ngl {gpu_layers}", sequence, a.tokens)
            divergence, _ = _compare_with_a(rows, a)
        return limits.exceeded(divergence)

    fewest_that_diverge = bisect_left(range(offload_b.layers), True, key=diverges_with)
    if fewest_that_diverge == 0:
        return None
    return offload_b.total - fewest_that_diverge  # layers are offloaded from the last one back


def _reshaping(settings: Settings) -> dict[str, Any]:
    """The values of the samplers that `diff` can vary."""
    return {name: getattr(settings, name) for name in COMPARABLE_SAMPLERS}


def _recording_sampler_effects(
    rows_b: Rows, sequence: Sequence, a: _SideA, settings_b: Settings, effects: list[_SamplerEffect]
) -> Rows:
    """Pass B's rows on, and append to `effects` what each side's samplers leave of its row.

    KL cannot measure this: it has no finite value once a sampler removes a token.
    """
    neutral = Settings(temperature=1, top_k=0, top_p=1, min_p=0)
    with (
        sequence.sampler(neutral.changed(_reshaping(a.settings)), 0, []) as sampler_a,
        sequence.sampler(neutral.changed(_reshaping(settings_b)), 0, []) as sampler_b,
    ):
        for position, logprobs in rows_b:
            drawn_a = sampler_a.draw(a.rows.read(position))
            drawn_b = sampler_b.draw(logprobs) if drawn_a else None
            if drawn_b:
                effects.append(_sampler_effect(sampler_a.chances(), sampler_b.chances()))
            yield position, logprobs


def _sampler_effect(probabilities_a: Floats, probabilities_b: Floats) -> _SamplerEffect:
    total_variation = float(np.abs(probabilities_a - probabilities_b).sum() / 2)
    kept_a = int(np.count_nonzero(probabilities_a))
    kept_b = int(np.count_nonzero(probabilities_b))
    return _SamplerEffect(total_variation, kept_a, kept_b)


def _sampler_summary(effects: list[_SamplerEffect]) -> dict[str, Any] | None:
    """The `sampler` object of `diff --json`."""
    if not effects:
        return None
    return {
        "probability_moved": figure(float(np.mean([effect.probability_moved for effect in effects]))),
        "median_tokens_kept": {
            "a": float(np.median([effect.tokens_kept_a for effect in effects])),
            "b": float(np.median([effect.tokens_kept_b for effect in effects])),
        },
    }


def _perplexity(mean_surprisal: float) -> float | None:
    if not math.isfinite(mean_surprisal):
        return None
    return round(math.exp(mean_surprisal), 3)
