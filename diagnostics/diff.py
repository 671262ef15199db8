"""Two configurations or two quantisations on one text. It runs in the worker."""

import math
import tempfile
from bisect import bisect_left
from typing import Any, BinaryIO

import numpy as np

from tokenglass.configs.errors import InputError
from tokenglass.configs.schema import Settings
from tokenglass.diagnostics import forcing, layers
from tokenglass.diagnostics.divergence import REFERENCE, Divergence, figure
from tokenglass.diagnostics.layers import Layers
from tokenglass.diagnostics.trials import noise
from tokenglass.engine import offload
from tokenglass.engine.events import Notice, Step
from tokenglass.engine.host import Host
from tokenglass.engine.native.context import Context


def _rows(host: Host, label: str, context: Context, tokens: list[int], sketch: Layers | None) -> forcing.Rows:
    """Logits at every position. A call gives only a few rows, so the cache is filled a whole batch at a time, as
    in real use, and each short stretch is then run again on top of what that batch left before it."""
    end, few = len(tokens) - 1, context.most_outputs
    if context.ubatch <= few:
        plan = forcing.steps(tokens, few, 0, end)
    else:
        plan = []
        for start in range(0, end, context.batch):
            whole = tokens[start : min(start + context.batch, end)]
            plan += [Step(start, whole, 0), *reversed(forcing.steps(tokens, few, start, start + len(whole)))]
            plan += [Step(start, whole, 0)] if start + len(whole) < end else []
    done = 0
    for step in plan:
        host.progress(label, done, end)
        done += step.outputs
        yield from forcing.run(context, [step], sketch)


def _against(store: BinaryIO, rows: forcing.Rows, tokens: list[int]) -> tuple[Divergence, float]:
    divergence, surprise = Divergence(), 0.0
    for position, logprobs in rows:
        store.seek(position * logprobs.nbytes)
        first = np.frombuffer(store.read(logprobs.nbytes), np.float32)
        divergence.kl[position] = forcing.kl_terms(first, logprobs)
        divergence.same_top[position] = bool(first.argmax() == logprobs.argmax())
        surprise -= float(logprobs[tokens[position + 1]])
    return divergence, surprise


def compare(host: Host, a: Settings, b: Settings, text: str, most: int) -> dict[str, Any]:
    """KL is over the whole vocabulary: A's distributions wait in a temporary file, so memory stays flat."""
    limits = forcing.limits(host, a.changed(REFERENCE))
    context = host.context(a, tap=True)
    vocab, shape = context.model.vocab, (context.model.layers, context.model.width)
    tokens = vocab.encode(text, add_special=True)
    if len(tokens) < 2:
        raise InputError("the text needs at least two tokens")
    if len(tokens) > (most := min(most, context.size)):
        host.emit(Notice(f"Comparing the first {most} of {len(tokens)} tokens; --tokens and -c allow more."))
    tokens = tokens[:most]
    spelling = vocab.size, [vocab.bytes_of(token) for token in tokens]

    with tempfile.TemporaryFile() as store:
        first, surprise_a = Layers(context, len(tokens), overwrite=False), 0.0
        for position, logprobs in _rows(host, "Running A", context, tokens, first):
            store.seek(position * logprobs.nbytes)
            store.write(logprobs.tobytes())
            surprise_a -= float(logprobs[tokens[position + 1]])

        context = host.context(b, tap=True)
        vocab, placed = context.model.vocab, offload.obtained(context.model, b)
        if vocab.size != spelling[0] or [vocab.bytes_of(token) for token in tokens] != spelling[1]:
            raise InputError("the two models have different vocabularies, so their distributions cannot be compared")
        if len(tokens) > context.size:
            raise InputError(f"B's context of {context.size} cannot hold the {len(tokens)} tokens")
        alike = (context.model.layers, context.model.width) == shape
        second = Layers(context, len(tokens), overwrite=False) if alike else None
        divergence, surprise_b = _against(store, _rows(host, "Running B", context, tokens, second), tokens)

        def wrong(count: int) -> bool:
            rows = _rows(host, f"B with -ngl {count}", host.context(b.changed(gpu_layers=count)), tokens, None)
            return limits.exceeded(_against(store, rows, tokens)[0])

        diverges = limits.exceeded(divergence)
        least = bisect_left(range(placed.layers), True, key=wrong) if diverges else 0

    distance = layers.errors(first.sketches, second.sketches) if second else None
    parting = None if distance is None else layers.parting(distance, noise(host, a.changed(REFERENCE), tokens))
    count, kl = len(tokens) - 1, [divergence.kl[at] for at in sorted(divergence.kl)]
    return {
        "tokens": len(tokens),
        "diverges": diverges,
        "kl": {"mean": figure(divergence.mean), "median": figure(sorted(kl)[count // 2]), "max": figure(max(kl))},
        "top_token_agreement": round(divergence.agreement, 4),
        "perplexity": {side: _perplexity(total / count) for side, total in (("a", surprise_a), ("b", surprise_b))},
        "first_token": limits.first(divergence) if diverges else None,
        "first_different_top_token": min((at for at, same in divergence.same_top.items() if not same), default=None),
        "first_layer": parting.layer if parting and diverges else None,
        "first_bad_offloaded_layer": placed.total - least if least else None,
        "kl_by_token": [figure(value) for value in kl],
        "error_by_layer": parting.by_layer if parting else [],
        **limits.evidence(),
    }


def _perplexity(surprise: float) -> float | None:
    return round(math.exp(surprise), 3) if math.isfinite(surprise) else None
