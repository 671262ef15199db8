"""Two configurations or two quantisations on one text. It runs in the worker."""

import math
import tempfile
from bisect import bisect_left
from typing import Any, BinaryIO

import numpy as np

from tokenglass.diagnostics.compare import forcing, layers
from tokenglass.diagnostics.compare.divergence import REFERENCE, RESHAPING, Divergence, figure
from tokenglass.diagnostics.compare.layers import Layers
from tokenglass.diagnostics.compare.reference import Rows
from tokenglass.diagnostics.compare.trials import noise
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import ContextFull, InputError, Settings
from tokenglass.engine.events import Notice, Step
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Sequence


def _rows(lab: Lab, label: str, sequence: Sequence, tokens: list[int], sketch: Layers | None) -> Rows:
    """Logits at every position. A call gives only a few rows, so the cache is filled a whole batch at a time, as
    in real use, and each short stretch is then run again on top of what that batch left before it."""
    end, few = len(tokens) - 1, sequence.most_outputs
    if sequence.ubatch <= few:
        plan = forcing.steps(tokens, few, 0, end)
    else:
        plan = []
        for start in range(0, end, sequence.batch):
            whole = tokens[start : min(start + sequence.batch, end)]
            plan += [Step(start, whole, 0), *reversed(forcing.steps(tokens, few, start, start + len(whole)))]
            plan += [Step(start, whole, 0)] if start + len(whole) < end else []
    done = 0
    for step in plan:
        lab.progress(label, done, end)
        done += step.outputs
        yield from forcing.run(sequence, [step], sketch)


def _against(store: BinaryIO, rows: Rows, tokens: list[int]) -> tuple[Divergence, float]:
    kl, same_top, surprise = {}, {}, 0.0
    for position, logprobs in rows:
        store.seek(position * logprobs.nbytes)
        first = np.frombuffer(store.read(logprobs.nbytes), np.float32)
        kl[position] = forcing.kl_terms(first, logprobs)
        same_top[position] = bool(first.argmax() == logprobs.argmax())
        surprise -= float(logprobs[tokens[position + 1]])
    return Divergence("A", kl, same_top), surprise


def _sampled(store: BinaryIO, rows: Rows, sequence: Sequence, sides: list[Settings], found: list[Any]) -> Rows:
    """Passes the rows on, and notes what each side's samplers leave. KL has no finite value once a token is removed."""
    neutral = Settings(temperature=1, top_k=0, top_p=1, min_p=0)
    chains = [neutral.changed({name: getattr(side, name) for name in RESHAPING}) for side in sides]
    with sequence.sampler(chains[0], 0, []) as first, sequence.sampler(chains[1], 0, []) as second:
        for position, logprobs in rows:
            store.seek(position * logprobs.nbytes)
            if first.sample(np.frombuffer(store.read(logprobs.nbytes), np.float32)) and second.sample(logprobs):
                a, b = first.chances(), second.chances()
                found.append((np.abs(a - b).sum() / 2, np.count_nonzero(a), np.count_nonzero(b)))
            yield position, logprobs


def _sized_for_text(lab: Lab, a: Settings, b: Settings, text: str, most: int) -> tuple[Settings, Settings]:
    """Both sides, with room for up to `most` tokens of the text. It is counted only if that many might not fit."""
    if lab.sized_for(a, most) == a and lab.sized_for(b, most) == b:
        return a, b
    with lab.vocabulary(a) as vocab:
        needed = min(most, len(vocab.encode(text, add_special=True)))
    return lab.sized_for(a, needed), lab.sized_for(b, needed)


def compare(lab: Lab, a: Settings, b: Settings, text: str, most: int) -> dict[str, Any]:
    """KL is over the whole vocabulary: A's distributions wait in a temporary file, so memory stays flat."""
    a, b = _sized_for_text(lab, a, b, text, most)
    limits = forcing.limits(lab, a.changed(REFERENCE))
    with tempfile.TemporaryFile() as store:
        with lab.sequence(a, read_graph=True) as sequence:
            vocab, shape = sequence.vocab, (sequence.model.layers, sequence.model.width)
            tokens = vocab.encode(text, add_special=True)
            if len(tokens) < 2:
                raise InputError("the text needs at least two tokens")
            if len(tokens) > (most := min(most, sequence.size)) and text != PROSE:
                lab.emit(Notice(f"Comparing the first {most} of {len(tokens)} tokens; --tokens and -c allow more."))
            tokens = tokens[:most]
            spelling = vocab.size, [vocab.bytes_of(token) for token in tokens]
            first, surprise_a = Layers(sequence, len(tokens), overwrite=False), 0.0
            placed_a = offload.obtained(sequence.model, a)
            for position, logprobs in _rows(lab, "Running A", sequence, tokens, first):
                store.seek(position * logprobs.nbytes)
                store.write(logprobs.tobytes())
                surprise_a -= float(logprobs[tokens[position + 1]])

        with lab.sequence(b, read_graph=True) as sequence:
            vocab, placed = sequence.vocab, offload.obtained(sequence.model, b)
            if vocab.size != spelling[0] or [vocab.bytes_of(token) for token in tokens] != spelling[1]:
                raise InputError("the two models have different vocabularies, so they cannot be compared")
            if len(tokens) > sequence.size:
                raise ContextFull(f"B's context of {sequence.size} cannot hold the {len(tokens)} tokens")
            alike = (sequence.model.layers, sequence.model.width) == shape
            second = Layers(sequence, len(tokens), overwrite=False) if alike else None
            rows, sampled = _rows(lab, "Running B", sequence, tokens, second), list[Any]()
            if any(getattr(a, name) != getattr(b, name) for name in RESHAPING):
                rows = _sampled(store, rows, sequence, [a, b], sampled)
            divergence, surprise_b = _against(store, rows, tokens)
        for note in filter(None, (placed_a.note, placed.note)):
            lab.emit(Notice(note))

        def wrong(count: int) -> bool:
            with lab.sequence(b.changed(gpu_layers=count)) as sequence:
                rows = _rows(lab, f"B with -ngl {count}", sequence, tokens, None)
                return limits.exceeded(_against(store, rows, tokens)[0])

        diverges = limits.exceeded(divergence)
        least = bisect_left(range(placed.layers), True, key=wrong) if diverges else 0

    distance = layers.errors(first.sketches, second.sketches) if second else None
    parting = None if distance is None else layers.parting(distance, noise(lab, a.changed(REFERENCE), tokens))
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
        "sampler": _effect(np.array(sampled)) if sampled else None,
        "kl_by_token": [figure(value) for value in kl],
        "error_by_layer": parting.by_layer if parting else [],
        **limits.evidence(),
    }


def _effect(found: Any) -> dict[str, Any]:
    kept = dict(zip("ab", np.median(found[:, 1:], axis=0).tolist(), strict=True))
    return {"probability_moved": figure(found[:, 0].mean()), "median_tokens_kept": kept}


def _perplexity(surprise: float) -> float | None:
    return round(math.exp(surprise), 3) if math.isfinite(surprise) else None
