"""From texts to batches of pieces, and from their vectors back to one per text."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from tokenglass.configs import InputError
from tokenglass.engine.embedding.chunker import Encode, Piece, split
from tokenglass.engine.embedding.results import Chunk, Document, Layout, Options, Pass, Report, Vectors
from tokenglass.engine.models.progress import ReportProgress

Placed = tuple[int, Piece]  # the index of a text, and a piece of it
_SURROGATE = re.compile("[\ud800-\udfff]")


class Assembly:
    """Builds the report of a run: take its `pieces`, `add` them in batches, and `finish`.

    It holds a running sum for each text, so memory does not grow with a text's chunks unless `chunk_vectors`
    asks for their vectors.
    """

    def __init__(
        self, texts: Sequence[str], layout: Layout, options: Options, chunk_vectors: bool, progress: ReportProgress
    ) -> None:
        self.report = Report(layout, options, [Document() for _ in texts])
        self._texts = texts
        self._keep_chunk_vectors = chunk_vectors
        self._progress = progress
        self._characters_before = [0, *accumulate(len(text) for text in texts)]  # each text, and then the end

    def pieces(self, encode: Encode, room: int) -> Iterator[Placed]:
        """The pieces of all the texts, of up to `room` tokens each. A text that cannot be cut gets an error."""
        overlap = self.report.options.overlap
        if overlap > room // 2:
            raise InputError(f"--overlap {overlap} is too large: it can be half of a chunk's {room} tokens of text")
        for index, text in enumerate(self._texts):
            try:
                _check_text(text)
                for piece in split(text, encode, room, overlap):
                    if piece.tokens:
                        yield index, piece
            except InputError as error:
                self.report.documents[index].error = str(error)

    def add(
        self, batch: Sequence[Placed], embed: Callable[[], tuple[Vectors, int | None]], counted: bool = True
    ) -> None:
        """Run one batch. `embed` gives its vectors and the tokens read; `counted` is false if pieces hold bytes."""
        started = time.perf_counter()
        vectors, tokens = embed()
        ms = round((time.perf_counter() - started) * 1000, 2)
        batch_number = len(self.report.batches)
        self.report.batches.append(Pass(chunks=len(batch), tokens=tokens, ms=ms))

        weigh_equally = self.report.options.combine == "mean"
        for (index, piece), vector in zip(batch, vectors, strict=True):
            chunk = Chunk(
                start=piece.start,
                end=piece.end,
                tokens=piece.tokens if counted else None,
                weight=1 if weigh_equally else piece.tokens,
                batch=batch_number,
                norm=_norm(vector),
            )
            self._add_chunk(self.report.documents[index], chunk, vector)

        last_index, last_piece = batch[-1]
        done = self._characters_before[last_index] + last_piece.end
        self._progress("Embedding", done, self._characters_before[-1])

    def _add_chunk(self, document: Document, chunk: Chunk, vector: Vectors) -> None:
        """Add a chunk's unit vector to its document's sum. If it has no direction, the document gets an error."""
        document.chunks.append(chunk)
        if not chunk.norm:
            if not document.error:
                fault = "NaN or infinity" if chunk.norm is None else "only zeros"
                document.error = f"got {fault} from the model for characters {chunk.start}-{chunk.end}"
                document.engine_fault = True
            return

        unit = vector / np.float32(chunk.norm)
        if self._keep_chunk_vectors:
            chunk.vector = unit
        weighted = unit * chunk.weight
        document.vector = weighted if document.vector is None else document.vector + weighted

    def finish(self) -> Report:
        """The report, in which each document has either a unit vector or an error."""
        for document in self.report.documents:
            _normalise(document)
        return self.report


def _normalise(document: Document) -> None:
    """Make a unit vector of a document's sum, or else say why it has none."""
    if document.vector is not None and not document.error:
        norm = _norm(document.vector)
        if norm:
            document.vector /= np.float32(norm)
            document.norm = norm / sum(chunk.weight for chunk in document.chunks)
            return
    document.vector = None
    if not document.error:
        document.error = "has chunks whose vectors cancel out" if document.chunks else "has no tokens for this model"


def packed(pieces: Iterable[Placed], tokens: int, most: int, special: int = 0) -> Iterator[list[Placed]]:
    """Batches of the pieces, in order: up to `most` pieces and `tokens` tokens in each. A longer piece goes alone.

    Each piece counts for `special` more tokens than it has.
    """
    batch: list[Placed] = []
    batch_tokens = 0
    for index, piece in pieces:
        length = len(piece.ids) + special
        is_full = batch_tokens + length > tokens or len(batch) == most
        if batch and is_full:
            yield batch
            batch = []
            batch_tokens = 0
        batch.append((index, piece))
        batch_tokens += length
    if batch:
        yield batch


def _check_text(text: str) -> None:
    """Refuse what is no text. The message reads on from the input's name."""
    if not text or text.isspace():
        raise InputError("is empty")
    if "\0" in text:
        raise InputError("holds NUL bytes, so it is binary or UTF-16, not UTF-8 text")
    surrogate = _SURROGATE.search(text)
    if surrogate:
        raise InputError(f"is not valid Unicode (character {surrogate.start()})")


def _norm(vector: Vectors) -> float | None:
    """A vector's length; None if that is not finite."""
    norm = float(np.linalg.norm(vector.astype(np.float64)))
    return norm if np.isfinite(norm) else None
