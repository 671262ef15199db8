"""How a token's parts are written."""

import math


def probability(logprob: float | None) -> float | None:
    return None if logprob is None else math.exp(min(0, logprob))


def hex_bytes(digits: str) -> str:
    return " ".join(digits[at : at + 2] for at in range(0, min(len(digits), 96), 2)) + "…" * (len(digits) > 96)


def quoted(text: str) -> str:
    """A piece of text with its spaces in sight."""
    return text.replace(" ", "·")
