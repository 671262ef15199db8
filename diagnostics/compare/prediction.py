"""What the logit lens gives."""

from dataclasses import dataclass


@dataclass
class Guess:
    id: int
    piece: str
    text: str
    probability: float


@dataclass
class Prediction:
    """One layer's, at one position."""

    top: list[Guess]
    rank: int | None = None  # of the token that came next, from 1
