"""A tensor of a GGUF beside its source in the checkpoint, and what a conversion may have done to that source."""

import math
import re
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.models.convert.shards import StoredTensor
from tokenglass.engine.models.gguf.header import Tensor
from tokenglass.engine.worker.sequence import Floats

_VOCABULARY_TENSORS = ("token_embd.weight", "output.weight")  # either side may pad these with further rows


class Transform(Enum):
    """What a conversion does to a tensor. Each value is how a message words it."""

    UNCHANGED = "as it is"
    # RoPE in transformers rotates a head's row i with row i + half; in llama.cpp, it rotates neighbouring rows.
    ROPE_PERMUTED = "paired"
    TRANSPOSED = "transposed"
    PLUS_ONE = "plus one"
    NEGATIVE_EXPONENTIAL = "negative exponential"


def tensor_kind(name: str) -> str:
    """A GGUF tensor's name without its layer, such as "ffn_up.weight"."""
    return re.sub(r"^blk\.\d+\.", "", name)


@dataclass
class TensorPair:
    """A tensor of the GGUF and its source. The source of a stack of experts is several tensors."""

    tensor: Tensor
    sources: list[StoredTensor]
    head_size: int  # of the model's attention heads
    skipped_rows: int = 0  # at the start of the source, which the GGUF leaves out

    @property
    def kind(self) -> str:
        return tensor_kind(self.tensor.name)

    @property
    def row_count(self) -> int:
        """The rows of the GGUF's tensor. A vector is one row."""
        return math.prod(self.tensor.shape[1:])

    @property
    def width(self) -> int:
        return self.tensor.shape[0]

    @property
    def shared_rows(self) -> int:
        """The number of rows that both sides have, as either may pad its vocabulary."""
        return min(self.row_count, self._source_size // self.width)

    @property
    def _source_size(self) -> int:
        return len(self.sources) * math.prod(self.sources[0].shape)

    def fits(self, transform: Transform) -> bool:
        """Whether the shapes allow the GGUF's tensor to be the source after this transform."""
        dimensions = [size for size in self.sources[0].shape if size > 1]
        if transform is Transform.TRANSPOSED:
            return len(self.sources) == 1 and dimensions == [self.width, self.row_count]
        if transform is Transform.ROPE_PERMUTED:
            permuted_length = self.row_count if self.row_count > 1 else self.width
            if permuted_length % self.head_size != 0:
                return False
        if dimensions and dimensions[-1] != self.width:
            return False
        if self.kind in _VOCABULARY_TENSORS:
            return True
        return len(self.sources) * math.prod(dimensions) == (self.row_count + self.skipped_rows) * self.width

    def expected_rows(self, transform: Transform, indices: NDArray[np.intp]) -> Floats:
        """What these rows of the GGUF's tensor should hold: the source's values, after the transform."""
        if transform is Transform.ROPE_PERMUTED:
            return self._rope_permuted_rows(indices)
        values = self._source_rows(indices, transposed=transform is Transform.TRANSPOSED)
        if transform is Transform.PLUS_ONE:
            return values + 1
        if transform is Transform.NEGATIVE_EXPONENTIAL:
            return -np.exp(values)
        return values

    def _rope_permuted_rows(self, indices: NDArray[np.intp]) -> Floats:
        """Interleave the two halves of each head: the rows of a matrix, or the elements of a bias."""
        interleaved = np.arange(self.head_size).reshape(2, -1).T.ravel()
        if self.row_count == 1:
            heads = self._source_rows(indices).reshape(-1, self.head_size)
            return heads[:, interleaved].reshape(1, -1)
        within_head = indices % self.head_size
        head_starts = indices - within_head
        return self._source_rows(head_starts + interleaved[within_head])

    def _source_rows(self, indices: NDArray[np.intp], *, transposed: bool = False) -> Floats:
        """Read rows from the sources, taken as one matrix with each source below the one before."""
        if transposed:
            matrices = [source.view().reshape(self.width, -1).T for source in self.sources]
        else:
            matrices = [source.view().reshape(-1, self.width) for source in self.sources]
        source_numbers, rows = np.divmod(indices + self.skipped_rows, len(matrices[0]))
        stored = [matrices[number][rows[source_numbers == number]] for number in np.unique(source_numbers)]
        return self.sources[0].floats(np.concatenate(stored))
