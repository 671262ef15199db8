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
from tokenglass.engine.native import lib
from tokenglass.engine.native.context import FLASH
from tokenglass.engine.native.graph import Floats, floats_at
from tokenglass.engine.native.model import Weights, failure
from tokenglass.engine.system.machine import usable_cores

_GRID = re.compile(r"preproc_out has (\d+) entries, grid_x = (\d+), grid_y = (\d+), has_overview = (\d)")
_SAVED_SIZE = struct.Struct("<ii5x")  # the end of a saved chunk; nothing else in the C API tells a tile's pixels


@cache
def _library() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        raise Unsupported(
            "this llama-cpp-python was built without mtmd, which images need: run `make setup`, or install it again "
            "with pip's --force-reinstall --no-cache-dir and without -DLLAVA_BUILD=OFF"
        ) from None
    ctypes.CFUNCTYPE(None, lib.POINTER, lib.POINTER)(("mtmd_log_set", mtmd_cpp._libmtmd))(lib.log_callback, None)
    return mtmd_cpp


@dataclass
class Shape:
    """Where the rows of a tile go."""

    count: int
    advance: int  # positions used
    causal: bool
    origin: NDArray[np.int32]  # by section of RoPE, the position of each row in a tile that starts at 0...
    slope: NDArray[np.int32]  # ...and whether it moves with the start

    def positions(self, start: int) -> NDArray[np.int32]:
        return self.origin + self.slope * np.int32(start)


@dataclass
class Cut:
    pieces: list[list[int] | Shape]  # tokens and tiles, in order
    seen: tuple[int, int] | None
    views: int  # pictures that the encoder is given; one tile may hold several


class Projector:
    def __init__(self, path: Path, model: Weights, settings: Settings) -> None:
        self._mtmd = mtmd = _library()
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = bool(model.devices and settings.mmproj_offload)
        params.device = model.devices[0].pointer if params.use_gpu else None
        params.n_threads, params.flash_attn_type = settings.threads or usable_cores(), FLASH[settings.flash_attn]
        params.image_min_tokens = settings.image_min_tokens or -1
        params.image_max_tokens = settings.image_max_tokens or -1
        params.print_timings, params.warmup = False, params.use_gpu  # the warm-up finds what a device cannot do
        with lib.captured() as log:
            self._pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not self._pointer:
            raise failure(f"use {path} as this model's projector", log)
        self.width: int = lib.llama.llama_model_n_embd_inp(model.pointer)
        if not mtmd.mtmd_support_vision(self._pointer):
            self.close()
            raise Unsupported(f"{path} is a projector for sound, not for images")

    def close(self) -> None:
        self._mtmd.mtmd_free(self._pointer)
        del self._pointer

    @contextmanager
    def _chunks(self, size: tuple[int, int], rgb: bytes | None) -> Iterator[list[Any]]:
        mtmd, marker = self._mtmd, self._mtmd.mtmd_default_marker()
        bitmap = mtmd.mtmd_bitmap_init(*size, ctypes.cast(rgb, ctypes.POINTER(ctypes.c_uint8)))  # type: ignore[arg-type]
        chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(marker, len(marker), False, True)
        try:
            with lib.captured(quiet=True) as self._log:
                failed = mtmd.mtmd_tokenize(self._pointer, chunks, ctypes.byref(text), (lib.POINTER * 1)(bitmap), 1)
            if failed:
                raise InputError("the projector cannot take an image of {}×{}: {}".format(*size, lib.reason(self._log)))
            yield [mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks))]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def cut(self, size: tuple[int, int]) -> Cut:
        """It needs no pixels, so it is quick."""
        with self._chunks(size, None) as chunks:
            tiles = [chunk for chunk in chunks if self._mtmd.mtmd_input_chunk_get_type(chunk)]
            pieces = [self._shape(chunk) if chunk in tiles else self._tokens(chunk) for chunk in chunks]
            width, height = self._pixels(tiles[len(tiles) // 2])
        if any(isinstance(piece, list) and min(piece) < 0 for piece in pieces):
            raise InputError(
                "the projector is another model's: this vocabulary lacks the tokens that go around an image"
            )
        found = next(filter(None, (_GRID.search(line.text) for line in self._log)))
        entries, across, down, overview = map(int, found.groups())
        seen = (width * across, height * down) if across else (width, height) if entries + overview == 1 else None
        return Cut(pieces, seen, entries + overview)

    def _tokens(self, chunk: Any) -> list[int]:
        tokens = self._mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count := lib.SIZE()))
        return list(tokens[: count.value])

    def _shape(self, chunk: Any) -> Shape:
        mtmd, count = self._mtmd, self._mtmd.mtmd_input_chunk_get_n_tokens(chunk)

        def placed(start: int) -> NDArray[np.int32]:
            if not mtmd.mtmd_decode_use_mrope(self._pointer):
                return np.arange(start, start + count, dtype=np.int32)[None]
            image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
            rows = (mtmd.mtmd_image_tokens_get_decoder_pos(image, start, row) for row in range(count))
            return np.array([(row.t, row.y, row.x, row.z) for row in rows], np.int32).T

        causal, origin = not mtmd.mtmd_decode_use_non_causal(self._pointer, chunk), placed(0)
        return Shape(count, mtmd.mtmd_input_chunk_get_n_pos(chunk), causal, origin, placed(1) - origin)

    def _pixels(self, chunk: Any) -> tuple[int, int]:
        self._mtmd.mtmd_input_chunk_save(chunk, None, 0, ctypes.byref(length := lib.SIZE()))
        saved = ctypes.create_string_buffer(length.value)
        self._mtmd.mtmd_input_chunk_save(chunk, saved, length.value, ctypes.byref(length))
        return _SAVED_SIZE.unpack(saved.raw[-_SAVED_SIZE.size :])

    @contextmanager
    def encoding(self, size: tuple[int, int], rgb: bytes) -> Iterator[list[Any]]:
        """The tiles of an image, scaled and normalised, for `encode`."""
        with self._chunks(size, rgb) as chunks:
            yield [chunk for chunk in chunks if self._mtmd.mtmd_input_chunk_get_type(chunk)]

    def encode(self, tile: Any) -> Floats:
        with lib.captured(quiet=True) as log:
            if self._mtmd.mtmd_encode_chunk(self._pointer, tile):
                raise Crashed(f"the projector failed on an image: {lib.reason(log)}")
        count, rows = self._mtmd.mtmd_input_chunk_get_n_tokens(tile), self._mtmd.mtmd_get_output_embd(self._pointer)
        return floats_at(ctypes.addressof(rows.contents), count * self.width).reshape(count, -1).copy()
