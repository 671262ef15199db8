"""Jobs that make given calls on a new context and compare the outcome, for `why`, `diff` and `lens`."""

import math

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import PLAIN_CPU, Divergence, Run
from tokenglass.diagnostics.compare.layers import Departure, LayerSketcher, first_departure, relative_errors
from tokenglass.diagnostics.compare.reference import Rows, Scores
from tokenglass.engine.events import Step, Token
from tokenglass.engine.tiles import text_only
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats, Sequence

_NOISE_TOKENS = 24
_CURED_ERROR_SHARE = 0.5  # of what a cured run still differs by, this much counts as noise


def score_reference(lab: Lab, run: Run, ids: list[int]) -> Scores:
    """Make the run's calls, and keep their distributions as those of the CPU reference."""
    return forcing.score(lab, forcing.LocalReference(PLAIN_CPU, run.settings), ids, run.plan)


def trial(lab: Lab, run: Run, reference: Scores) -> Divergence:
    """Make the run's calls, and compare their distributions with the reference's."""
    with lab.sequence(run.settings) as sequence:
        return forcing.compare(reference, _replay(lab, sequence, run))


def compare_trace(lab: Lab, tokens: list[Token], first: int, reference: Scores, broke_at: int | None) -> Divergence:
    """Compare the probabilities that a trace recorded with the reference's, in whichever direction differs more.

    `first` is the position whose logits gave the first token, and `broke_at` the one at which no logit was finite.
    """
    kl = {}
    same_top = {}
    for position, token in enumerate(tokens, first):
        top = reference.tops.get(position)
        if top is None:
            continue
        if token.non_finite:
            kl[position] = math.inf
        else:
            expected = dict(zip(top.ids.tolist(), top.logprobs.tolist(), strict=True))
            recorded = {alternative.id: alternative.logprob for alternative in token.top}
            kl[position] = forcing.kl_lower_bound(expected, recorded)
        same_top[position] = bool(token.top[0].id == top.ids[0])
    if broke_at is not None:
        kl[broke_at] = math.inf
        same_top[broke_at] = False
    return Divergence(reference.name, kl, same_top)


def locate_departure(lab: Lab, good: Run, bad: Run, cured: Run | None, tokens: list[int]) -> Departure:
    """Find the first layer and position at which the bad run departs from the good one.

    `cured` is the bad run without its fault. It shows what the rest of that run's settings cost each layer.
    """
    good_sketches = _sketch(lab, good, len(tokens))
    noise = layer_noise(lab, good.settings, tokens)
    if cured:
        cured_errors = relative_errors(good_sketches, _sketch(lab, cured, len(tokens)))
        noise = np.maximum(noise, _CURED_ERROR_SHARE * cured_errors.mean(axis=1))
    errors = relative_errors(good_sketches, _sketch(lab, bad, len(tokens)))
    return first_departure(errors, noise)


def layer_noise(lab: Lab, settings: Settings, tokens: list[int]) -> Floats:
    """Measure each layer's mean error between one batch and single tokens, under settings that are taken as healthy."""
    sample = text_only(tokens)[:_NOISE_TOKENS]
    in_one_batch = Run(settings, history=[], plan=forcing.steps(sample, size=_NOISE_TOKENS))
    one_at_a_time = Run(settings, history=[], plan=forcing.steps(sample, size=1))
    errors = relative_errors(_sketch(lab, in_one_batch, len(sample)), _sketch(lab, one_at_a_time, len(sample)))
    noise: Floats = errors.mean(axis=1)
    return noise


def _sketch(lab: Lab, run: Run, length: int) -> Floats:
    """Make the run's calls, and give the sketches of its first `length` positions."""
    with lab.sequence(run.settings, read_graph=True) as sequence:
        sketcher = LayerSketcher(sequence, length)
        for _ in _replay(lab, sequence, run, sketcher):
            pass
    return sketcher.sketches


def _replay(lab: Lab, sequence: Sequence, run: Run, sketcher: LayerSketcher | None = None) -> Rows:
    """Make the calls of the run's history and then those of its plan. Only the plan's rows are yielded."""
    calls = [_history_call(step) for step in run.history] + run.plan
    for done, step in enumerate(calls):
        if done % forcing.STEPS_PER_PROGRESS == 0:
            lab.progress("Replaying", done, len(calls))
        rows = list(forcing.run(sequence, [step], sketcher))
        if done >= len(run.history):
            yield from rows


def _history_call(step: Step) -> Step:
    """Limit a call of the history to one output, unless it gave logits at every position."""
    if step.outputs == len(step.tokens):
        return step
    return step._replace(outputs=min(step.outputs, 1))
