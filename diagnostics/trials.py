"""Jobs that make given calls on a new context and compare the outcome, for `why` and `diff`."""

from typing import Any

import numpy as np

from tokenglass.configs.schema import Settings
from tokenglass.diagnostics import forcing, layers
from tokenglass.diagnostics.divergence import Divergence, Run
from tokenglass.diagnostics.layers import Layers, Parting
from tokenglass.engine.events import Token
from tokenglass.engine.host import Host
from tokenglass.engine.native.context import Context
from tokenglass.engine.native.graph import Floats


def _rows(host: Host, context: Context, run: Run, sketch: Layers | None = None) -> forcing.Rows:
    calls = [step._replace(outputs=min(step.outputs, 1)) for step in run.history]
    for index, step in enumerate(calls + run.plan):
        if index % 8 == 0:
            host.progress("Replaying", index, len(calls) + len(run.plan))
        rows = list(forcing.run(context, [step], sketch))
        yield from rows if index >= len(calls) else ()


def reference(host: Host, run: Run) -> forcing.Reference:
    return forcing.keep(_rows(host, host.context(run.settings), run))


def trial(host: Host, run: Run, against: forcing.Reference) -> Divergence:
    return forcing.compare(against, _rows(host, host.context(run.settings), run))


def _at_least(first: dict[Any, float], second: dict[Any, float]) -> float:
    """A lower bound on KL from only the likeliest tokens of each: what `second` lacks gets the most it could."""
    least = min(second.values())
    other = [second.get(token, min(logprob, least)) for token, logprob in first.items()]
    return forcing.kl_terms(np.array([*first.values()], np.float32), np.array(other, np.float32))


def recorded(host: Host, tokens: list[Token], first: int, against: forcing.Reference) -> Divergence:
    """How far the probabilities in the trace are from the reference, in whichever direction shows it more."""
    divergence = Divergence()
    for position, token in enumerate(tokens, first):
        if (top := against.get(position)) is None or not token.top:
            continue
        ours = dict(zip(top.ids.tolist(), top.logprobs.tolist(), strict=True))
        theirs = {alternative.id: alternative.logprob for alternative in token.top}
        divergence.kl[position] = np.inf if token.non_finite else max(_at_least(ours, theirs), _at_least(theirs, ours))
        divergence.same_top[position] = bool(token.top[0].id == top.ids[0])
    return divergence


def _sketch(host: Host, run: Run, length: int) -> Floats:
    context = host.context(run.settings, tap=True)
    sketch = Layers(context, length)
    for _ in _rows(host, context, run, sketch):
        pass
    return sketch.sketches


def parting(host: Host, good: Run, bad: Run, cured: Run | None, tokens: list[int]) -> Parting:
    """The first layer and position at which the bad run leaves the good one.

    `cured` is the bad run without its fault: it shows what the rest of its settings cost each layer.
    """
    sketch, floor = _sketch(host, good, len(tokens)), noise(host, good.settings, tokens)
    if cured:
        floor = np.maximum(floor, layers.errors(sketch, _sketch(host, cured, len(tokens))).mean(axis=1) / 2)
    return layers.parting(layers.errors(sketch, _sketch(host, bad, len(tokens))), floor)


def noise(host: Host, settings: Settings, tokens: list[int]) -> Floats:
    """Layer by layer, the distance between batches and single tokens under healthy settings."""
    start = tokens[:24]
    batched, single = (_sketch(host, Run(settings, [], forcing.steps(start, size)), len(start)) for size in (24, 1))
    means: Floats = layers.errors(batched, single).mean(axis=1)
    return means
