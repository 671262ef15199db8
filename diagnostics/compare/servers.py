"""Two runtimes on one text, by the likeliest tokens that each reports. A server cannot be fed a reply's tokens."""

import re
from collections.abc import Iterator
from typing import Any

from tokenglass.diagnostics.compare.divergence import Divergence, Limits, figure
from tokenglass.diagnostics.compare.trials import at_least
from tokenglass.engine import Backend, InputError, Listener, Reply
from tokenglass.engine.events import Progress

CUTS, FOLLOWED = 16, 4  # prompts of growing length, and the greedy tokens that are compared after each
LIMITS = Limits(mean=0.05, token=0.5, noise=0)  # above what kernels and batch shapes do to a quantised model
_TIES = 2  # replies that may end early on one side, as a near tie with the end token can
_GREEDY = {"raw": True, "temperature": 0, "repeat_penalty": 1, "max_tokens": FOLLOWED, "seed": 1}


def prompts(text: str, most: int) -> list[str]:
    """`most` counts words here, since the server's tokens are not known beforehand."""
    ends = [match.end() for match in re.finditer(r"\S{1,24}", text)][:most]
    if len(ends) < 2:
        raise InputError("the text needs at least two words")
    return list(dict.fromkeys(text[: ends[max(1, len(ends) * cut // CUTS - 1)]] for cut in range(1, CUTS + 1)))


def answers(backend: Backend, texts: list[str], label: str, listener: Listener) -> Iterator[Reply]:
    backend.load(listener)
    for done, text in enumerate(texts):
        listener(Progress(label, done, len(texts)))
        backend.reset()
        yield backend.chat(text, **_GREEDY)


def _ended_early(ours: list[Reply], theirs: list[Reply]) -> list[int | None]:
    """The prompts' lengths. A server may give no probabilities for the end of a reply, so a KL cannot show this."""
    pairs = zip(ours, theirs, strict=True)
    return [
        b.prompt_tokens
        for a, b in pairs
        if a.finish_reason == "stop" and b.text.removeprefix(a.text).strip() and b.text.startswith(a.text)
    ]


def compare(a: list[Reply], b: list[Reply]) -> dict[str, Any]:
    kl, same_top, places = dict[int, float](), dict[int, bool](), list[int | None]()
    for ours, theirs in zip(a, b, strict=True):
        for at, pair in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
            first, second = ({each.text: each.logprob for each in reversed(token.top[:5])} for token in pair)
            if first and second:
                same_top[len(kl)] = pair[0].text == pair[1].text
                kl[len(kl)] = max(at_least(first, second), at_least(second, first))
                places.append(ours.prompt_tokens and ours.prompt_tokens + at)
            if pair[0].text != pair[1].text:  # from here on they continue different texts
                break
    if not kl:
        raise InputError(
            "a server gives no logprobs, so there is nothing to compare: use `doctor --url` with --reference"
        )
    divergence, values = Divergence("A", kl, same_top), sorted(kl.values())
    first_bad = LIMITS.first(divergence) if LIMITS.exceeded(divergence) else None
    ended = {"a": _ended_early(a, b), "b": _ended_early(b, a)}
    silent = max(ended.values(), key=len)
    where = places[first_bad] if first_bad is not None else silent[0] if silent[_TIES:] else None
    return {
        "tokens": len(kl),
        "diverges": first_bad is not None or len(silent) > _TIES,
        "beyond_limits": first_bad is not None,
        "ended_early": {side: len(each) for side, each in ended.items()},
        "kl": {"mean": figure(divergence.mean), "median": figure(values[len(values) // 2]), "max": figure(values[-1])},
        "top_token_agreement": round(divergence.agreement, 4),
        "first_token": where,
        "kl_by_token": [*map(figure, kl.values())],
        "positions": places,
        "prompt_tokens": {"a": a[-1].prompt_tokens, "b": b[-1].prompt_tokens},
        **LIMITS.evidence(),
        "noise_floor": None,
    }
