"""Jobs that make given calls on a new context and compare the outcome, for `why` and `diff`."""

from collections import deque
from typing import Any, cast

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare import forcing, layers
from tokenglass.diagnostics.compare.divergence import PLAIN_CPU, Divergence, Run
from tokenglass.diagnostics.compare.layers import Layers, Parting
from tokenglass.diagnostics.compare.reference import Rows, Scores
from tokenglass.engine.events import Token
from tokenglass.engine.tiles import text_only
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats, Sequence


def _rows(lab: Lab, sequence: Sequence, run: Run, sketch: Layers | None = None) -> Rows:
    calls = [
        step if step.outputs == len(step.tokens) else step._replace(outputs=min(step.outputs, 1))
        for step in run.history
    ]
    for index, step in enumerate(calls + run.plan):
        if index % 8 == 0:
            lab.progress("Replaying", index, len(calls) + len(run.plan))
        rows = list(forcing.run(sequence, [step], sketch))
        yield from rows if index >= len(calls) else ()


def reference(lab: Lab, run: Run, ids: list[int]) -> Scores:
    return forcing.score(lab, forcing.Local(PLAIN_CPU, run.settings), ids, run.plan)


def trial(lab: Lab, run: Run, against: Scores) -> Divergence:
    with lab.sequence(run.settings) as sequence:
        return forcing.compare(against, _rows(lab, sequence, run))


def at_least(first: dict[Any, float], second: dict[Any, float]) -> float:
    """A lower bound on KL from only the likeliest tokens of each: what `second` lacks gets the most it could."""
    least = min(second.values())
    other = [second.get(token, min(logprob, least)) for token, logprob in first.items()]
    return forcing.kl_terms(np.array([*first.values()], np.float32), np.array(other, np.float32))


def recorded(lab: Lab, tokens: list[Token], first: int, against: Scores, broke_at: int | None = None) -> Divergence:
    """How far the probabilities in the trace are from the reference, in whichever direction shows it more.

    `broke_at` is the position at which no logit was finite.
    """
    kl, same_top = {}, {}
    for position, token in enumerate(tokens, first):
        if top := against.tops.get(position):
            ours = dict(zip(top.ids.tolist(), top.logprobs.tolist(), strict=True))
            theirs = {alternative.id: alternative.logprob for alternative in token.top}
            kl[position] = np.inf if token.non_finite else max(at_least(ours, theirs), at_least(theirs, ours))
            same_top[position] = bool(token.top[0].id == top.ids[0])
    if broke_at is not None:
        kl[broke_at], same_top[broke_at] = np.inf, False
    return Divergence(against.name, kl, same_top)


def _sketch(lab: Lab, run: Run, length: int) -> Floats:
    with lab.sequence(run.settings, read_graph=True) as sequence:
        deque(_rows(lab, sequence, run, sketch := Layers(sequence, length)), 0)
    return sketch.sketches


def parting(lab: Lab, good: Run, bad: Run, cured: Run | None, tokens: list[int]) -> Parting:
    """The first layer and position at which the bad run leaves the good one.

    `cured` is the bad run without its fault: it shows what the rest of its settings cost each layer.
    """
    sketch, floor = _sketch(lab, good, len(tokens)), noise(lab, good.settings, tokens)
    if cured:
        floor = np.maximum(floor, layers.errors(sketch, _sketch(lab, cured, len(tokens))).mean(axis=1) / 2)
    return layers.parting(layers.errors(sketch, _sketch(lab, bad, len(tokens))), floor)


def noise(lab: Lab, settings: Settings, tokens: list[int]) -> Floats:
    """Layer by layer, the distance between batches and single tokens under healthy settings."""
    start = text_only(tokens)[:24]
    batched, single = (_sketch(lab, Run(settings, [], forcing.steps(start, size)), len(start)) for size in (24, 1))
    return cast(Floats, layers.errors(batched, single).mean(axis=1))
