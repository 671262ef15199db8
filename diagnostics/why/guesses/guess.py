"""What is known about one guess. The fields are the keys of `guesses[]` in `why --json`. None means not measured."""

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal[
    "tipped",  # it is the file's first choice, and the reference clearly prefers another
    "sampled",  # it is not the file's first choice either, so the sampler picked it
    "same",  # it is the reference's first choice too
    "undecided",  # the reference prefers another, but narrowly, or only in wording, or the file is not quantised
    "not_tested",  # this reference cannot be compared with this reply
]


@dataclass
class Rival:
    """What the model might have written in place of a guess."""

    text: str
    probability: float  # of all of `text`, and of its ending there if the guess begins with it
    whole: bool = True  # otherwise `text` may be only the start of a word, a name or a number


@dataclass
class ReferenceResult:
    """What the same model at higher precision makes of a guess."""

    name: str
    outcome: Outcome
    probability: float | None = None  # of the guess
    prefers: Rival | None = None  # its own first choice, where that is another fact
    note: str | None = None  # why it was not tested


@dataclass
class Guess:
    """A name, a number or an answer that the model wrote although it found others about as likely."""

    text: str
    start: int  # characters of the reply's text
    end: int
    probability: float  # of all of `text`, before any sampler
    rivals: list[Rival] = field(default_factory=list)  # the likeliest first
    first_choice: bool = True  # no rival was likelier at the token where the two part
    repeated_at: int | None = None  # for a guess in the reasoning: where the answer repeats it
    rescored: bool = False  # the reply came without probabilities, so these are from its file, run here
    draws: list[str] | None = None  # what the model wrote there in new draws, at temperature 1
    agreeing_draws: int | None = None  # how many of them state the same
    reference: ReferenceResult | None = None
