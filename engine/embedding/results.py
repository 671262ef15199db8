"""What an embedding run is asked for, and what it reports."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import InputError

Vectors = NDArray[np.float32]
Pooling = Literal["mean", "cls", "last"]
Combine = Literal["weighted", "mean"]


@dataclass(frozen=True)
class Options:
    """How a text's chunks are cut, pooled and combined."""

    pooling: Pooling | None = None  # None is the model's own
    combine: Combine = "weighted"
    overlap: int = 0  # tokens

    def __post_init__(self) -> None:
        if self.pooling not in (None, *get_args(Pooling)):
            raise InputError(f"pooling must be mean, cls or last, not {self.pooling!r}")
        if self.combine not in get_args(Combine):
            raise InputError(f"combine must be weighted or mean, not {self.combine!r}")
        if not isinstance(self.overlap, int) or self.overlap < 0:
            raise InputError(f"overlap must be a whole number from 0, not {self.overlap!r}")


@dataclass(frozen=True)
class Layout:
    """How the model is run. An endpoint leaves out whatever it does not expose."""

    model: str
    window: int  # most tokens in a chunk, special tokens included
    special: int | None = None  # tokens that each chunk gains
    pooling: Pooling | None = None
    causal: bool | None = None
    batch: int | None = None  # llama.cpp's batch and micro-batch, which are equal
    pack: int | None = None  # chunks share a batch up to this many tokens
    sequences: int | None = None  # most chunks in a batch
    fingerprint: str | None = None
    tokenizer: str | None = None  # "tokenizer.json" or "llama.cpp"


@dataclass(slots=True)
class Chunk:
    """A span of a text that was embedded by itself."""

    start: int  # in characters, the overlap included
    end: int
    tokens: int | None  # without the overlap and special tokens
    weight: int  # its share in the document's vector
    batch: int  # its index in the report's batches
    norm: float | None  # of the pooled vector; None if not finite
    vector: Vectors | None = None  # of length 1; kept on request


@dataclass(slots=True)
class Document:
    """The result for one text: its vector, or an error."""

    vector: Vectors | None = None  # of length 1; None if there is an error
    chunks: list[Chunk] = field(default_factory=list)
    norm: float | None = None  # of the mean of the chunks' unit vectors: lower as they disagree
    error: str | None = None  # reads on from the input's name, such as "is empty"
    engine_fault: bool = False  # the error is the model's, not the input's

    @property
    def tokens(self) -> int | None:
        """The text's own tokens; None if a server could not count them."""
        return _total([chunk.tokens for chunk in self.chunks])


@dataclass(slots=True)
class Pass:
    """One batch given to llama.cpp, or one request to an endpoint."""

    chunks: int
    tokens: int | None  # all that the model read
    ms: float


@dataclass
class Report:
    """The results of a run, with how it was made."""

    layout: Layout
    options: Options
    documents: list[Document]  # one per text, in order
    batches: list[Pass] = field(default_factory=list)

    @property
    def tokens(self) -> int | None:
        """All that the model read, special and overlapping tokens included."""
        return _total([batch.tokens for batch in self.batches])


def _total(counts: list[int | None]) -> int | None:
    """The sum of some counts; None if any is unknown."""
    known = [count for count in counts if count is not None]
    return sum(known) if len(known) == len(counts) else None
