"""From texts to batches of pieces, and from their vectors back to one per text."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from tokenglass.configs import InputError
from tokenglass.engine.embedding.chunker import Encode, Piece, split
from tokenglass.engine.embedding.results import Chunk, Document, Layout, Options, Pass, Report, Vectors

Placed = tuple[int, Piece]  # a piece, after the index of its text
Progress = Callable[[str, int, int], object]
_SURROGATE = re.compile("[\ud800-\udfff]")


class Assembly:
    """Keeps a running sum per text, so memory does not grow with a text's vectors unless they are asked for."""

    def __init__(self, texts: Sequence[str], layout: Layout, options: Options, keep: bool, progress: Progress) -> None:
        self.report = Report(layout, options, [Document() for _ in texts])
        self._texts, self._keep, self._progress = texts, keep, progress
        self._before = [0, *accumulate(map(len, texts))]

    def pieces(self, encode: Encode, room: int) -> Iterator[Placed]:
        if (overlap := self.report.options.overlap) > room // 2:
            raise InputError(f"--overlap {overlap} is too large: it can be half of a chunk's {room} tokens of text")
        for index, text in enumerate(self._texts):
            try:
                _check(text)
                yield from ((index, piece) for piece in split(text, encode, room, overlap) if piece.tokens)
            except InputError as error:
                self.report.documents[index].error = str(error)

    def add(
        self, batch: Sequence[Placed], embed: Callable[[], tuple[Vectors, int | None]], counted: bool = True
    ) -> None:
        """Run one batch. `embed` gives its vectors and the tokens read; `counted` is false if pieces hold bytes."""
        began = time.perf_counter()
        vectors, tokens = embed()
        number, plain = len(self.report.batches), self.report.options.combine == "mean"
        self.report.batches.append(Pass(len(batch), tokens, round((time.perf_counter() - began) * 1000, 2)))
        for (index, piece), vector in zip(batch, vectors, strict=True):
            document, norm = self.report.documents[index], _norm(vector)
            weight = 1 if plain else piece.tokens
            chunk = Chunk(piece.start, piece.end, piece.tokens if counted else None, weight, number, norm)
            document.chunks.append(chunk)
            if norm:
                unit = vector / np.float32(norm)
                chunk.vector = unit if self._keep else None
                document.vector = unit * weight if document.vector is None else document.vector + unit * weight
            elif not document.error:
                what = "NaN or infinity" if norm is None else "only zeros"
                document.error = f"got {what} from the model for characters {piece.start}-{piece.end}"
                document.engine_fault = True
        self._progress("Embedding", self._before[index] + piece.end, self._before[-1])

    def finish(self) -> Report:
        for document in self.report.documents:
            if document.vector is not None and not document.error and (norm := _norm(document.vector)):
                document.vector /= np.float32(norm)
                document.norm = norm / sum(chunk.weight for chunk in document.chunks)
            else:
                cause = "has chunks whose vectors cancel out" if document.chunks else "has no tokens for this model"
                document.vector, document.error = None, document.error or cause
        return self.report


def packed(pieces: Iterable[Placed], tokens: int, most: int, special: int = 0) -> Iterator[list[Placed]]:
    """Pieces in order, up to `most` and `tokens` at a time. One that is longer than that goes alone."""
    batch, used = list[Placed](), 0
    for placed in pieces:
        length = len(placed[1].ids) + special
        if batch and (used + length > tokens or len(batch) == most):
            yield batch
            batch, used = [], 0
        batch.append(placed)
        used += length
    if batch:
        yield batch


def _check(text: str) -> None:
    if not text or text.isspace():
        raise InputError("is empty")
    if "\0" in text:
        raise InputError("holds NUL bytes, so it is binary or UTF-16, not UTF-8 text")
    if lone := _SURROGATE.search(text):
        raise InputError(f"is not valid Unicode (character {lone.start()})")


def _norm(vector: Vectors) -> float | None:
    norm = float(np.linalg.norm(vector.astype(np.float64)))
    return norm if np.isfinite(norm) else None
