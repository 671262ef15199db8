"""Checking the rows that entered the model against those of the tokens that were submitted."""

import math
import zlib
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.events import Batch, InputReading
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native.arrays import Floats
from tokenglass.engine.native.table import Table
from tokenglass.engine.worker.model import Model, open_table

InputName = Literal["embeddings", "per_layer"]

_EMBEDDING_TABLE = "token_embd.weight"
PER_LAYER_TABLE = "per_layer_token_embd.weight"
_TABLE_BY_INPUT: dict[InputName, str] = {"embeddings": _EMBEDDING_TABLE, "per_layer": PER_LAYER_TABLE}

_SAME_DIRECTION = 0.999  # a cosine, since some models scale the row
_LEAST_SQUARED_NORM = 1e-20  # a shorter row has no direction to compare


class _EmbeddingLora(NamedTuple):
    """A LoRA of the embedding table. A token's row of `a`, times `scaled_b`, is added to the token's own row."""

    a: Table
    scaled_b: Floats


class InputCheck:
    """Compares a model's inputs with the tables in its file. Without `read_tables`, it has none to compare with."""

    def __init__(self, model: Model, *, read_tables: bool) -> None:
        self._tables = _input_tables(model.header) if read_tables else {}
        self._loras = _embedding_loras(model)
        self._last_rows: dict[InputName, bytes] = {}  # of the micro-batch before

    def check(
        self, name: InputName, source: str, rows: Floats, batch: Batch, projected_rows: Floats | None = None
    ) -> InputReading:
        """Describe the `rows` that entered for `batch`, with any fault in them.

        They should be the table's rows for its tokens or, for an image, the `projected_rows`.
        """
        table = self._tables.get(name)
        if name == "per_layer" and table and rows.size % table.width == 0:
            rows = rows.reshape(-1, table.width)  # Gemma 3n has a row per token and layer
        data = rows.tobytes()
        reading = InputReading(name, source, list(rows.shape), norm(rows), fingerprint(data), matches=None)

        width = rows.shape[1]
        if projected_rows is not None and projected_rows.shape[1] >= width:
            expected = projected_rows[:, :width]  # any rest is for deeper layers
            expected_name = "what the projector made"
        elif projected_rows is None and table and table.width == width:
            expected = self._token_rows(name, table, batch.tokens)
            expected_name = "the submitted tokens' own"
        else:
            return reading
        if reading.norm is None:
            return reading

        if len(rows) != len(batch.tokens):
            reading.fault = f"it has length {len(rows)} for {len(batch.tokens)} submitted tokens"
        elif expected.tobytes() != data:  # they are equal, unless the model scales them
            reading.fault = self._wrong_rows_fault(name, rows, expected, expected_name, batch.start)
        reading.matches = reading.fault is None
        self._last_rows[name] = data[-width * rows.itemsize :]
        return reading

    def _token_rows(self, name: InputName, table: Table, tokens: list[int]) -> Floats:
        rows = table.rows(tokens)
        if name == "embeddings":
            for lora in self._loras:
                rows = rows + lora.a.rows(tokens) @ lora.scaled_b
        return rows

    def _wrong_rows_fault(
        self, name: InputName, rows: Floats, expected: Floats, expected_name: str, start: int
    ) -> str | None:
        wrong = _in_another_direction(rows, expected)
        if not wrong.any():
            return None
        first = int(wrong.argmax())
        fault = f"{wrong.sum()} of {len(rows)} rows are not {expected_name}, the first at position {start + first}"
        if rows[first].tobytes() == self._last_rows.get(name):
            fault += ", which repeats the last row of the call before"
        return fault


def norm(values: Floats) -> float | None:
    """The Euclidean norm of all the values, or None if it is not finite."""
    flat = values.reshape(-1)
    length = math.sqrt(flat @ flat)
    return round(length, 4) if math.isfinite(length) else None


def fingerprint(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def _in_another_direction(rows: Floats, expected: Floats) -> NDArray[np.bool_]:
    """For each row, whether it is something other than a multiple of the expected one."""
    dot_products = np.vecdot(rows, expected)
    expected_squares = np.vecdot(expected, expected)
    row_squares = np.vecdot(rows, rows)
    has_direction: NDArray[np.bool_] = expected_squares > _LEAST_SQUARED_NORM
    differs: NDArray[np.bool_] = dot_products <= _SAME_DIRECTION * np.sqrt(expected_squares * row_squares)
    return has_direction & differs


def _input_tables(header: Header) -> dict[InputName, Table]:
    """The tables in which the model looks its tokens up, where they can be read and compared."""
    if any("hadamard" in key for key in header.metadata):  # a rotated table is not what enters the graph
        return {}
    tensors = {tensor.name: tensor for tensor in header.tensors}
    tables = {}
    for name, tensor_name in _TABLE_BY_INPUT.items():
        if tensor_name in tensors:
            table = open_table(tensors[tensor_name])
            if table.readable:
                tables[name] = table
    return tables


def _embedding_loras(model: Model) -> list[_EmbeddingLora]:
    """Those of the model's adapters that change its embedding table."""
    loras = []
    for header, scale in model.adapters:
        tensors = {tensor.name: tensor for tensor in header.tensors}
        if f"{_EMBEDDING_TABLE}.lora_a" not in tensors:
            continue
        a = open_table(tensors[f"{_EMBEDDING_TABLE}.lora_a"])
        b = open_table(tensors[f"{_EMBEDDING_TABLE}.lora_b"])
        rank = b.width
        alpha = header.metadata.get("adapter.lora.alpha") or rank
        scaled_b = b.rows(range(b.count)).T * np.float32(scale * alpha / rank)
        loras.append(_EmbeddingLora(a, scaled_b))
    return loras
