"""What the logit lens gives. The parent process reads these types, so they stand apart from the lens's jobs."""

from dataclasses import dataclass


@dataclass
class Guess:
    """A token that might come next."""

    id: int
    piece: str  # as the vocabulary spells it
    text: str
    probability: float


@dataclass
class Prediction:
    """What one layer predicts at one position."""

    top: list[Guess]  # the likeliest first
    rank: int | None = None  # of the token that did come next, counted from 1
