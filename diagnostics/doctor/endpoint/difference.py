"""How to tell a real difference between two of a server's replies from rounding."""

from typing import Literal

from tokenglass.diagnostics.doctor.answer import Answer
from tokenglass.engine.events import Token
from tokenglass.engine.text.prefix import common_prefix_length

_NEAR_TIE = 0.5  # nats: a prompt cache changes batch shapes, and so can swap two tokens that are this close

# Why two greedy replies to one prompt part. The values appear in the checks' evidence.
Difference = Literal[
    "none",  # they do not
    "tie",  # at two tokens that are almost equally likely
    "sampled",  # the server did not take the likeliest token
    "real",  # the model's distribution was another
    "unknown",  # there are no logprobs to tell by
]


def difference(first: Answer, second: Answer) -> Difference:
    """Why two greedy replies to one prompt part, according to the logprobs of each at the place where they do."""
    if first.full_text.strip() == second.full_text.strip():
        return "none"
    offset = common_prefix_length(first.full_text, second.full_text)
    reasons = {_difference_by_logprobs(first, second, offset), _difference_by_logprobs(second, first, offset)}
    if "tie" in reasons:
        return "tie"
    if "sampled" in reasons:
        return "sampled"
    if "real" in reasons:
        return "real"
    return "unknown"


def _difference_by_logprobs(answer: Answer, other: Answer, offset: int) -> Difference:
    """Why a reply parts from another at this character, according to its own logprobs alone."""
    token, token_start = _token_at(answer, offset)
    if token is None or token.logprob is None or len(token.top) < 2:
        return "unknown"

    rivals = [rival for rival in token.top if rival.text != token.text and rival.logprob != token.logprob]
    other_continuation = other.full_text[token_start:]
    # Servers spell end tokens and lone bytes in their own ways. If the other reply took one, it may be any rival.
    if other_continuation and other_continuation[:2].isascii():
        rivals = [rival for rival in rivals if rival.text and other_continuation.startswith(rival.text)]
    if any(abs(rival.logprob - token.logprob) < _NEAR_TIE for rival in rivals):
        return "tie"

    best_logprob = max(alternative.logprob for alternative in token.top)
    return "sampled" if best_logprob - token.logprob > _NEAR_TIE else "real"


def _token_at(answer: Answer, offset: int) -> tuple[Token | None, int]:
    """The token that holds a character of the reply, if any does, and the offset at which that token begins."""
    start = 0
    for token in answer.reply.tokens:
        end = start + len(token.text)
        if end > offset:
            return token, start
        start = end
    return None, start
