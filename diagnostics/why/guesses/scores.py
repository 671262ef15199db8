"""A reply's tokens, placed in its text, with the probabilities that the model gave them and their alternatives."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from tokenglass.engine import Reply
from tokenglass.engine.events import Alternative

_FEWEST_ALTERNATIVES = 2  # the first may be the token itself


@dataclass
class ScoredToken:
    """A token that spells `text[start:end]`. A character that is split over tokens belongs to each of them."""

    start: int
    end: int
    ids: list[int]  # empty for a server's chunk, until a local vocabulary has spelt it
    logprob: float | None
    others: list[Alternative]  # the likeliest tokens besides this one


def recorded_tokens(reply: Reply) -> list[ScoredToken]:
    """The tokens with the scores that were recorded. A score without alternatives cannot show a guess, and is None."""
    tokens = []
    emitted = len(reply.prompt.prefix) if reply.prompt else 0
    start = emitted
    for token in reply.tokens:
        emitted += len(token.text)
        decoded = emitted + len(token.held)
        end = decoded + 1 if token.pending else decoded
        if token.id is None:
            ids = []
            own_text = bytes.fromhex(token.raw).decode(errors="replace")
            others = [other for other in token.top if other.text != own_text]
        else:
            ids = [token.id]
            others = [other for other in token.top if other.id != token.id]
        is_scored = len(token.top) >= _FEWEST_ALTERNATIVES and not token.non_finite
        tokens.append(ScoredToken(start, end, ids, token.logprob if is_scored else None, others))
        start = decoded
    return tokens


def covering(tokens: list[ScoredToken], start: int, end: int) -> list[ScoredToken]:
    """The tokens that spell some of these characters."""
    first = bisect_right(tokens, start, key=lambda token: token.end)
    stop = bisect_left(tokens, end, key=lambda token: token.start)
    return tokens[first:stop]
