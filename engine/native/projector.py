"""llama.cpp's mtmd library: how an image is cut into tiles, and the rows that the projector makes of each."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import InputError, Settings
from tokenglass.engine.errors import Crashed, Unsupported
from tokenglass.engine.events import Log
from tokenglass.engine.native.arrays import Floats, copy_rows
from tokenglass.engine.native.buffers import logged_buffers
from tokenglass.engine.native.context import FLASH_ATTN_TYPES
from tokenglass.engine.native.ggml import POINTER, SIZE
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.native.lib import llama
from tokenglass.engine.native.log import capture_log, failure, first_error, log_callback, log_matches
from tokenglass.engine.native.model import Weights
from tokenglass.engine.system.machine import usable_cores

MtmdChunk = Any  # a pointer to a mtmd_input_chunk, which holds text tokens or one tile

_GRID_LINE = re.compile(r"preproc_out has (\d+) entries, grid_x = (\d+), grid_y = (\d+), has_overview = (\d)")
# A saved chunk ends with a tile's width and height, then 5 more bytes. Nothing else in the C API tells a tile's pixels.
_SAVED_CHUNK_END = struct.Struct("<ii5x")
_MODEL_DEFAULT = -1  # as a limit on an image's tokens


@cache
def _load_mtmd() -> Any:
    """The bindings of mtmd, with its log joined to llama.cpp's."""
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        raise Unsupported(
            "this llama-cpp-python was built without mtmd, which images need: run `make setup`, or install it again "
            "with pip's --force-reinstall --no-cache-dir and without -DLLAVA_BUILD=OFF"
        ) from None
    log_set = ctypes.CFUNCTYPE(None, POINTER, POINTER)(("mtmd_log_set", mtmd_cpp._libmtmd))
    log_set(log_callback, None)
    return mtmd_cpp


@dataclass
class TileLayout:
    """How many rows a tile has, and at which positions they go. Both arrays are by section of RoPE, then by row."""

    row_count: int
    position_count: int  # how far the tile advances the position; less than `row_count` under M-RoPE
    causal: bool  # otherwise its rows all see each other
    positions_from_zero: NDArray[np.int32]  # in a tile that starts at position 0
    moves_with_start: NDArray[np.int32]  # 1 or 0

    def positions(self, start: int) -> NDArray[np.int32]:
        return self.positions_from_zero + self.moves_with_start * np.int32(start)


@dataclass
class ImageLayout:
    """How an image of some size enters a prompt."""

    pieces: list[list[int] | TileLayout]  # text tokens and tiles, in order
    scaled_size: tuple[int, int] | None  # None where mtmd does not tell
    views: int  # pictures that the encoder is given; one tile may hold several

    @property
    def tiles(self) -> list[TileLayout]:
        return [piece for piece in self.pieces if isinstance(piece, TileLayout)]


class Projector:
    """A mtmd_context: a vision encoder with its projection into a model's embeddings.

    To `warm_up` reserves the compute buffers, and finds what a device cannot do.
    """

    def __init__(
        self, path: Path, model: Weights, settings: Settings, device: Device | None = None, *, warm_up: bool = False
    ) -> None:
        self._mtmd = _load_mtmd()
        params = self._mtmd.mtmd_context_params_default()
        params.use_gpu = device is not None
        params.device = device.pointer if device else None
        params.n_threads = settings.threads_batch or settings.threads or usable_cores()
        params.flash_attn_type = FLASH_ATTN_TYPES[settings.flash_attn]
        params.image_min_tokens = settings.image_min_tokens or _MODEL_DEFAULT
        params.image_max_tokens = settings.image_max_tokens or _MODEL_DEFAULT
        params.print_timings = False
        params.warmup = warm_up
        with capture_log(quiet=model.simulated) as log:
            self._pointer = self._mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not self._pointer:
            raise failure(f"use {path} as this model's projector", log)
        reserved = [buffer.size for buffer in logged_buffers(log, model.devices) if buffer.purpose == "compute"]
        self.compute_bytes = sum(reserved)
        self.width: int = llama.llama_model_n_embd_inp(model.pointer)
        if not self._mtmd.mtmd_support_vision(self._pointer):
            self.close()
            raise Unsupported(f"{path} is a projector for sound, not for images")

    def close(self) -> None:
        self._mtmd.mtmd_free(self._pointer)
        del self._pointer  # a later use raises, where llama.cpp would crash

    def layout(self, size: tuple[int, int]) -> ImageLayout:
        """How an image of this size is cut into tiles. It needs no pixels, so it is quick."""
        with self._tokenise(size, rgb=None) as (chunks, log):
            tiles = [chunk for chunk in chunks if self._is_tile(chunk)]
            pieces = [self._tile_layout(chunk) if chunk in tiles else self._text_tokens(chunk) for chunk in chunks]
            tile_width, tile_height = self._tile_size(tiles[len(tiles) // 2])
        if any(isinstance(piece, list) and min(piece) < 0 for piece in pieces):
            raise InputError(
                "the projector is another model's: this vocabulary lacks the tokens that go around an image"
            )

        grid = next(log_matches(_GRID_LINE, log))
        entries, columns, rows, overviews = map(int, grid.groups())
        views = entries + overviews
        if columns:
            scaled_size = (tile_width * columns, tile_height * rows)
        elif views == 1:
            scaled_size = (tile_width, tile_height)
        else:
            scaled_size = None
        return ImageLayout(pieces, scaled_size, views)

    @contextmanager
    def preprocess(self, size: tuple[int, int], rgb: bytes) -> Iterator[list[MtmdChunk]]:
        """The tiles of an image, scaled and normalised for `encode`. They are freed after the block."""
        with self._tokenise(size, rgb) as (chunks, _):
            yield [chunk for chunk in chunks if self._is_tile(chunk)]

    def encode(self, tile: MtmdChunk) -> Floats:
        """The rows that stand for this tile in the model's input."""
        with capture_log(quiet=True) as log:
            status = self._mtmd.mtmd_encode_chunk(self._pointer, tile)
        if status:
            raise Crashed(f"the projector failed on an image: {first_error(log)}")
        count = self._mtmd.mtmd_input_chunk_get_n_tokens(tile)
        return copy_rows(self._mtmd.mtmd_get_output_embd(self._pointer), count, self.width)

    @contextmanager
    def _tokenise(self, size: tuple[int, int], rgb: bytes | None) -> Iterator[tuple[list[MtmdChunk], list[Log]]]:
        """The chunks of a prompt that is one image, and what mtmd logged as it made them."""
        mtmd = self._mtmd
        width, height = size
        marker = mtmd.mtmd_default_marker()
        pixels = ctypes.cast(rgb, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
        bitmap = mtmd.mtmd_bitmap_init(width, height, pixels)
        bitmaps = (POINTER * 1)(bitmap)
        chunks = mtmd.mtmd_input_chunks_init()
        text = mtmd.mtmd_input_text(marker, len(marker), add_special=False, parse_special=True)
        try:
            with capture_log(quiet=True) as log:
                status = mtmd.mtmd_tokenize(self._pointer, chunks, ctypes.byref(text), bitmaps, len(bitmaps))
            if status:
                raise InputError(f"the projector cannot take an image of {width}×{height}: {first_error(log)}")
            count = mtmd.mtmd_input_chunks_size(chunks)
            yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)], log
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _is_tile(self, chunk: MtmdChunk) -> bool:
        return bool(self._mtmd.mtmd_input_chunk_get_type(chunk) != self._mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)

    def _text_tokens(self, chunk: MtmdChunk) -> list[int]:
        count = SIZE()
        tokens = self._mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
        return list(tokens[: count.value])

    def _tile_layout(self, tile: MtmdChunk) -> TileLayout:
        row_count = self._mtmd.mtmd_input_chunk_get_n_tokens(tile)
        causal = not self._mtmd.mtmd_decode_use_non_causal(self._pointer, tile)
        from_zero = self._row_positions(tile, row_count, start=0)
        position_count = self._mtmd.mtmd_input_chunk_get_n_pos(tile)
        from_one = self._row_positions(tile, row_count, start=1)
        return TileLayout(row_count, position_count, causal, from_zero, moves_with_start=from_one - from_zero)

    def _row_positions(self, tile: MtmdChunk, row_count: int, start: int) -> NDArray[np.int32]:
        """By section of RoPE, the position of each row of a tile that begins at `start`."""
        if not self._mtmd.mtmd_decode_use_mrope(self._pointer):
            return np.arange(start, start + row_count, dtype=np.int32)[np.newaxis]
        image_tokens = self._mtmd.mtmd_input_chunk_get_tokens_image(tile)
        positions = []
        for row in range(row_count):
            position = self._mtmd.mtmd_image_tokens_get_decoder_pos(image_tokens, start, row)
            positions.append((position.t, position.y, position.x, position.z))
        return np.array(positions, np.int32).T

    def _tile_size(self, tile: MtmdChunk) -> tuple[int, int]:
        """A tile's width and height in pixels."""
        length = SIZE()
        self._mtmd.mtmd_input_chunk_save(tile, None, 0, ctypes.byref(length))  # this only asks for the length
        saved = ctypes.create_string_buffer(length.value)
        self._mtmd.mtmd_input_chunk_save(tile, saved, length.value, ctypes.byref(length))
        return _SAVED_CHUNK_END.unpack(saved.raw[-_SAVED_CHUNK_END.size :])
