"""`diff` with a server: two runtimes on one text, compared by the likeliest tokens that each reports.

A server cannot be teacher-forced. So both sides continue prefixes of the text greedily, for a few tokens each.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenglass.diagnostics.compare.divergence import Divergence, Limits, figure
from tokenglass.diagnostics.compare.forcing import kl_lower_bound
from tokenglass.engine import Backend, InputError, Listener, Reply
from tokenglass.engine.events import Progress, Token

_PREFIXES = 16  # of growing length
_GREEDY = {"raw": True, "temperature": 0, "repeat_penalty": 1, "max_tokens": 4, "seed": 1}
_WORD = re.compile(r"\S{1,24}")
_ALTERNATIVES = 5  # that are compared at each token
_LIMITS = Limits(mean=0.05, token=0.5, noise=0)  # above what kernels and batch shapes do to a quantised model
_ALLOWED_EARLY_ENDS = 2  # a near-tie with the end token can end a reply on one side only


class _ComparedToken(NamedTuple):
    position: int | None  # in the context; None if side A does not count its prompt's tokens
    kl: float
    same_top: bool


def prompts(text: str, most_words: int) -> list[str]:
    """Cut prefixes of growing length from the text. It counts words, as a server's tokens are not known beforehand."""
    word_ends = [word.end() for word in _WORD.finditer(text)][:most_words]
    if len(word_ends) < 2:
        raise InputError("the text needs at least two words")
    prefixes = []
    for number in range(1, _PREFIXES + 1):
        words = max(2, len(word_ends) * number // _PREFIXES)
        prefix = text[: word_ends[words - 1]]
        if prefix not in prefixes:
            prefixes.append(prefix)
    return prefixes


def answers(backend: Backend, texts: list[str], label: str, listener: Listener) -> Iterator[Reply]:
    """Have one side continue each prompt greedily, with nothing cached from the one before."""
    backend.load(listener)
    for done, text in enumerate(texts):
        listener(Progress(label, done, len(texts)))
        backend.reset()
        yield backend.chat(text, **_GREEDY)


def compare(replies_a: list[Reply], replies_b: list[Reply]) -> dict[str, Any]:
    """Compare two sides' `answers` to the same prompts. The result has the keys of `diff --json`."""
    compared: list[_ComparedToken] = []
    for reply_a, reply_b in zip(replies_a, replies_b, strict=True):
        compared += _compare_tokens(reply_a, reply_b)
    if not compared:
        raise InputError(
            "a server gives no logprobs, so there is nothing to compare: use `doctor --url` with --reference"
        )
    divergence = Divergence(
        "A",
        kl={index: token.kl for index, token in enumerate(compared)},
        same_top={index: token.same_top for index, token in enumerate(compared)},
    )
    first_bad = _LIMITS.first(divergence) if _LIMITS.exceeded(divergence) else None

    early_ends_a = _early_ends(replies_a, replies_b)
    early_ends_b = _early_ends(replies_b, replies_a)
    most_early_ends = max(early_ends_a, early_ends_b, key=len)
    ends_too_often = len(most_early_ends) > _ALLOWED_EARLY_ENDS

    if first_bad is not None:
        first_token = compared[first_bad].position
    elif ends_too_often:
        first_token = most_early_ends[0]
    else:
        first_token = None
    return {
        "tokens": len(compared),
        "diverges": first_bad is not None or ends_too_often,
        "beyond_limits": first_bad is not None,
        "ended_early": {"a": len(early_ends_a), "b": len(early_ends_b)},
        "kl": divergence.kl_summary(),
        "top_token_agreement": round(divergence.agreement, 4),
        "first_token": first_token,
        "kl_by_token": [figure(token.kl) for token in compared],
        "positions": [token.position for token in compared],
        "prompt_tokens": {"a": replies_a[-1].prompt_tokens, "b": replies_b[-1].prompt_tokens},
        **_LIMITS.evidence(),
        "noise_floor": None,  # the limits are fixed, and no floor was measured
    }


def _compare_tokens(reply_a: Reply, reply_b: Reply) -> Iterator[_ComparedToken]:
    """Compare two replies to one prompt, up to and including the first token at which they differ."""
    for index, (token_a, token_b) in enumerate(zip(reply_a.tokens, reply_b.tokens, strict=False)):
        same_top = token_a.text == token_b.text
        if token_a.top and token_b.top:
            position = reply_a.prompt_tokens
            if position:
                position += index
            kl = kl_lower_bound(_logprobs_by_text(token_a), _logprobs_by_text(token_b))
            yield _ComparedToken(position, kl, same_top)
        if not same_top:  # from here on they continue different texts
            break


def _logprobs_by_text(token: Token) -> dict[str, float]:
    """The token's likeliest alternatives. Of two with the same text, the likelier is kept."""
    return {alternative.text: alternative.logprob for alternative in reversed(token.top[:_ALTERNATIVES])}


def _early_ends(replies: list[Reply], other_replies: list[Reply]) -> list[int | None]:
    """The lengths of the prompts after which this side ended its reply, where the other went on with the same text.

    A server may give no probabilities for the end of a reply, so a KL cannot show this.
    """
    prompt_lengths = []
    for reply, other in zip(replies, other_replies, strict=True):
        other_went_on = other.text.startswith(reply.text) and other.text.removeprefix(reply.text).strip()
        if reply.finish_reason == "stop" and other_went_on:
            prompt_lengths.append(other.prompt_tokens)
    return prompt_lengths
