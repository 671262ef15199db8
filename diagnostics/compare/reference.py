"""What a run is judged against.

A comparison clears only what its two sides do not share, so each reference has a name, which its verdict gives.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.events import Step

if TYPE_CHECKING:
    from tokenglass.engine.worker.lab import Lab, Vocab

Rows = Iterable[tuple[int, NDArray[np.float32]]]  # positions, each with the log-probabilities of the next token


class Basis(NamedTuple):
    """What a verdict rests on, and the faults that this cannot show."""

    name: str
    blind_to: str


OWN_FILE = Basis("the file alone", blind_to="a plausible but wrong value, weight or template")
SAME_BUILD = Basis("the CPU reference", blind_to="a fault in the file, or in every path of llama.cpp")
ORIGINAL = Basis("the original checkpoint", blind_to="what the model never learned")
ORIGINAL_FILES = Basis("the original's files", blind_to="how llama.cpp computes with them")
OWN_REPLIES = Basis("the server's own replies", blind_to="a fault that all of them share")
OWN_ANSWERS = Basis("the template and the model's own replies", blind_to="how another runtime renders and parses them")
SAME_FILE = Basis("this build on the same file", blind_to="a fault in that file")
SPECIFICATION = Basis("the API's specification", blind_to="whether what the reply says is right")
OTHER_CONFIGURATION = Basis("configuration B", blind_to="a fault that both configurations share")


class Reference(Protocol):
    """Anything that can say which token it expects after each of some given tokens."""

    name: str

    def logprobs(self, lab: "Lab", ids: list[int], calls: list[Step] | None = None) -> Rows:
        """Give the log-probabilities at every position of `ids`.

        With `calls`, give only those at their outputs. A reference that batches at all then uses their shapes.
        """


class Top(NamedTuple):
    """The likeliest tokens at one position, the likeliest first."""

    ids: NDArray[np.intp]
    logprobs: NDArray[np.float32]


class Scores(NamedTuple):
    """The likeliest tokens at each position, according to the reference of this name."""

    name: str
    tops: dict[int, Top]


class Spelling(NamedTuple):
    """How a vocabulary spells some tokens. Another model can be fed those tokens only if it spells them alike."""

    vocabulary_size: int
    token_bytes: dict[int, bytes]

    @classmethod
    def of(cls, vocab: "Vocab", tokens: list[int]) -> "Spelling":
        return cls(vocab.size, {token: vocab.bytes_of(token) for token in tokens})

    def matches(self, vocab: "Vocab") -> bool:
        if vocab.size != self.vocabulary_size:
            return False
        return all(vocab.bytes_of(token) == spelt for token, spelt in self.token_bytes.items())
