"""What a run is judged against. A comparison clears only what its two sides do not share, so each one has a name."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.events import Step

if TYPE_CHECKING:
    from tokenglass.engine.worker.lab import Lab

Rows = Iterable[tuple[int, NDArray[np.float32]]]  # positions, each with the log-probabilities of the next token


class Basis(NamedTuple):
    """What a verdict rests on."""

    name: str
    blind_to: str


OWN_FILE = Basis("the file alone", "a plausible but wrong value, weight or template")
SAME_BUILD = Basis("the CPU reference", "a fault in the file, or in every path of llama.cpp")
ORIGINAL = Basis("the original checkpoint", "what the model never learned")
ORIGINAL_FILES = Basis("the original's files", "how llama.cpp computes with them")
OWN_REPLIES = Basis("the server's own replies", "a fault that all of them share")
OWN_ANSWERS = Basis("the template and the model's own replies", "how another runtime renders and parses them")
SAME_FILE = Basis("this build on the same file", "a fault in that file")


class Reference(Protocol):
    name: str

    def logprobs(self, lab: "Lab", ids: list[int], calls: list[Step] | None = None) -> Rows:
        """At every position of `ids`; or only at the outputs of `calls`, in their shapes if it batches at all."""


class Top(NamedTuple):
    ids: NDArray[np.intp]
    logprobs: NDArray[np.float32]


class Scores(NamedTuple):
    """The likeliest tokens at each position, according to the reference of this name."""

    name: str
    tops: dict[int, Top]
