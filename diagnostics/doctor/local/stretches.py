"""Finding stretches of a model's tensors that are zero, or that repeat bytes from elsewhere in the file."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.models.gguf.header import Tensor

Bytes = NDArray[np.uint8]

# All sizes are in bytes, unless the name says otherwise.
SHORTEST_STRETCH = 4096  # a page
_BLOCK = 1 << 22  # how much is compared or hashed at a time
_CELL = 512  # zeros are first looked for in whole cells
_ROW_TOLERANCE = 8  # a stretch that ends nearer than this to the edge of a row ends at that edge

# Repeats are found through anchors: places chosen by their content, so that a copy has the same ones wherever it lies.
_WORD = 2  # the bytes are read as 16-bit words
_WORD_VALUES = 1 << 16
_ANCHORS_WANTED = 2_000_000
_LEAST_ANCHOR_SPACING = 256  # in words, on average
_HASHED_WORDS = 16  # at each anchor
_HASH_FACTORS = np.array([1, 1000003, 998244353, 6700417], np.uint64)  # one for each four of those words
_SHORT_RUN = 64  # no repeat counts at this distance or less, or from an anchor with this many zeros
_MOST_DISTANCES = 200  # between an anchor and its copy; the commonest are tried
_ANCHORS_PER_DISTANCE = 500  # roughly how many are tried


class Place(NamedTuple):
    tensor: Tensor
    offset: int  # bytes into it


class Stretch(NamedTuple):
    """Bytes of a tensor that are zero or, if they have a source, that repeat the bytes there."""

    tensor: Tensor
    start: int
    end: int
    source: Place | None = None

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def row_size(self) -> int:
        return self.tensor.nbytes // math.prod(self.tensor.shape[1:])

    @property
    def rows(self) -> range:
        """The rows that it covers, with each end rounded to the nearest edge of a row."""
        return range(round(self.start / self.row_size), round(self.end / self.row_size))

    @property
    def is_whole_rows(self) -> bool:
        off_at_start = abs(self.start - self.rows.start * self.row_size)
        off_at_end = abs(self.end - self.rows.stop * self.row_size)
        return max(off_at_start, off_at_end) < _ROW_TOLERANCE

    @property
    def pattern(self) -> tuple[str, range, bool]:
        """Where it lies, whichever the layer. A pruned or padded model has the same pattern in many layers."""
        name_in_any_layer = re.sub(r"\d+", "", self.tensor.name)
        return name_in_any_layer, self.rows, self.is_whole_rows


class _Anchors(NamedTuple):
    positions: NDArray[np.intp]  # in bytes, counted through all the tensors as if they were joined
    hashes: NDArray[np.uint64]  # of the bytes at each


def find_stretches(tensors: list[Tensor], progress: Callable[[int, int], None]) -> list[Stretch]:
    """The zeroed stretches of these tensors, and then the repeated ones. `progress` gets the bytes done and in all."""
    total_bytes = sum(tensor.nbytes for tensor in tensors)
    spacing = max(_LEAST_ANCHOR_SPACING, total_bytes // _WORD // _ANCHORS_WANTED)
    zeroed: list[Stretch] = []
    positions = [np.empty(0, np.intp)]
    hashes = [np.empty(0, np.uint64)]
    scanned_bytes = 0
    for tensor in tensors:
        progress(scanned_bytes, total_bytes)
        zeroed += _zeroed_stretches(tensor)
        for anchors in _anchors(tensor, spacing, tensor_start=scanned_bytes):
            positions.append(anchors.positions)
            hashes.append(anchors.hashes)
        scanned_bytes += tensor.nbytes
    all_anchors = _Anchors(np.concatenate(positions), np.concatenate(hashes))
    return [*zeroed, *_repeated_stretches(tensors, all_anchors)]


def _map_bytes(tensor: Tensor) -> Bytes:
    return np.asarray(np.memmap(tensor.file, np.uint8, mode="r", offset=tensor.offset, shape=(tensor.nbytes,)))


def _common_prefix(first: Bytes, second: Bytes) -> int:
    """How many bytes at the start agree. It compares ever larger parts, so an early difference costs little."""
    length = min(len(first), len(second))
    start = 0
    step = SHORTEST_STRETCH
    while start < length:
        end = min(start + step, length)
        unequal = first[start:end] != second[start:end]
        if unequal.any():
            return start + int(unequal.argmax())
        start = end
        step = min(2 * step, _BLOCK)
    return length


def _common_suffix(first: Bytes, second: Bytes) -> int:
    return _common_prefix(first[::-1], second[::-1])


def _zeroed_stretches(tensor: Tensor) -> Iterator[Stretch]:
    """Find each run of cells that are all zero, and widen it to where the zeros really begin and end."""
    data = _map_bytes(tensor)
    cell_count = len(data) // _CELL
    cells = data[: cell_count * _CELL].reshape(cell_count, _CELL).view(np.uint64)
    begin_with_zero = np.flatnonzero(cells[:, 0] == 0)  # a cheap test, which rules out nearly every cell
    zero_cells = begin_with_zero[~cells[begin_with_zero].any(axis=1)]
    if len(zero_cells) == 0:
        return

    zeros = np.zeros(_CELL, np.uint8)
    run_starts = np.flatnonzero(np.diff(zero_cells) > 1) + 1
    for run in np.split(zero_cells, run_starts):
        start = int(run[0]) * _CELL
        end = (int(run[-1]) + 1) * _CELL
        start -= _common_suffix(data[:start], zeros)
        end += _common_prefix(data[end:], zeros)
        if SHORTEST_STRETCH <= end - start < tensor.nbytes:  # weights.finite reports a tensor that is all zero
            yield Stretch(tensor, start, end)


def _anchors(tensor: Tensor, spacing: int, *, tensor_start: int) -> Iterator[_Anchors]:
    """A tensor's anchors, a block at a time. About one word in `spacing` is an anchor."""
    data = _map_bytes(tensor)
    threshold = max(1, _WORD_VALUES // spacing)
    most_in_a_block = 4 * _BLOCK // spacing  # in uniform data, every word could be one
    for block_start in range(0, len(data) - _SHORT_RUN, _BLOCK):
        word_count = min(_BLOCK // _WORD + _HASHED_WORDS, (len(data) - block_start) // _WORD)
        words = data[block_start : block_start + word_count * _WORD].view(np.uint16)

        # Each word is scrambled with the next. Taking 1 away wraps round, so that zeros are never an anchor.
        these_words = words[:-_HASHED_WORDS]
        next_words = words[1 : 1 - _HASHED_WORDS]
        scrambled = these_words * np.uint16(40503) + next_words * np.uint16(30011) - np.uint16(1)
        indices = np.flatnonzero(scrambled < threshold)[:most_in_a_block]

        contents = words[indices[:, None] + np.arange(_HASHED_WORDS)].view(np.uint64)
        hashes = (contents * _HASH_FACTORS).sum(axis=1)
        yield _Anchors(tensor_start + block_start + _WORD * indices, hashes)


def _suspected_copies(anchors: _Anchors) -> Iterator[tuple[int, list[int]]]:
    """The commonest distances between anchors of equal hash, each with a sample of the later ones' positions."""
    order = anchors.hashes.argsort(kind="stable")
    equal_to_next = np.flatnonzero(np.diff(anchors.hashes[order]) == 0)
    earlier = anchors.positions[order[equal_to_next]]
    later = anchors.positions[order[equal_to_next + 1]]
    distances = later - earlier

    distinct_distances, counts = np.unique(distances, return_counts=True)
    commonest_first = distinct_distances[np.argsort(-counts)]
    for distance in commonest_first[:_MOST_DISTANCES].tolist():
        positions = np.sort(later[distances == distance])
        stride = max(1, len(positions) // _ANCHORS_PER_DISTANCE)
        yield distance, positions[::stride].tolist()


def _repeated_stretches(tensors: list[Tensor], anchors: _Anchors) -> Iterator[Stretch]:
    """Equal hashes suggest where a copy lies. The bytes on both sides of its anchor then say how far it reaches."""
    tensor_starts = [0, *accumulate(tensor.nbytes for tensor in tensors)]

    def locate(position: int) -> Place:
        index = bisect_right(tensor_starts, position) - 1
        return Place(tensors[index], position - tensor_starts[index])

    for distance, positions in _suspected_copies(anchors):
        compared_to = 0  # anchors before this position lie in a stretch that has been measured
        for position in positions:
            if position < compared_to:
                continue
            copy = locate(position)
            source = locate(position - distance)
            copy_bytes = _map_bytes(copy.tensor)
            source_bytes = _map_bytes(source.tensor)
            before = _common_suffix(copy_bytes[: copy.offset], source_bytes[: source.offset])
            after = _common_prefix(copy_bytes[copy.offset :], source_bytes[source.offset :])
            compared_to = position + after

            if before + after < SHORTEST_STRETCH or distance <= _SHORT_RUN:
                continue
            if copy_bytes[copy.offset : copy.offset + _SHORT_RUN].any():
                source_start = Place(source.tensor, source.offset - before)
                yield Stretch(copy.tensor, copy.offset - before, copy.offset + after, source_start)
