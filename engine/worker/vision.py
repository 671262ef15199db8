"""Images in the worker: the ids that stand for each, and the rows behind those ids, which are made once."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import MIB, InputError, Settings
from tokenglass.engine import tiles
from tokenglass.engine.errors import WrongProjector
from tokenglass.engine.events import PromptImage
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native import lib
from tokenglass.engine.native.arrays import Floats
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.native.projector import ImageLayout, MtmdChunk, Projector, TileLayout
from tokenglass.engine.request import Request
from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.images import Image
from tokenglass.engine.worker.model import Model

T = TypeVar("T")

_MOST_IMAGE_BYTES = 1024 * MIB
_MOST_ROW_BYTES = 512 * MIB


@dataclass
class Tile:
    """A part of an image, as the projector made it."""

    layout: TileLayout
    rows: Floats
    encode_ms: float | None  # None if the rows were kept from before


class ImageRows(NamedTuple):
    """The rows of a tile that one call has submitted."""

    start: int  # the tokens before them
    rows: Floats
    positions: NDArray[np.int32]  # by section of RoPE, then by row
    encode_ms: float | None  # in the projector; only with a tile's first rows, and only if they were made now
    decode_ms: float  # in the model


def has_image(ids: list[int]) -> bool:
    return min(ids, default=0) < 0


def needs_projector(request: Request) -> bool:
    """Whether a request has images, in its messages or among its prompt's ids."""
    return bool(request.images) or has_image(request.prompt_ids or [])


class _RecentValues(Generic[T]):
    """The values that were put last, up to a number of bytes. The very last stays, however large it is."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._values: dict[object, T] = {}  # oldest first
        self._sizes: dict[object, int] = {}

    def get(self, key: object) -> T | None:
        return self._values.get(key)

    def put(self, key: object, value: T, size: int) -> None:
        self._values.pop(key, None)
        self._values[key] = value
        self._sizes[key] = size
        while len(self._values) > 1 and sum(self._sizes.values()) > self._most_bytes:
            oldest = next(iter(self._values))
            del self._values[oldest]
            del self._sizes[oldest]


class ImageStore:
    """The images that the worker has been given, and the rows that it has made of them. It outlives a model."""

    def __init__(self) -> None:
        self.rows = _RecentValues[Floats](_MOST_ROW_BYTES)
        self.disk_cache: DiskCache | None = None  # of the conversation that is being served
        self._images = _RecentValues[Image](_MOST_IMAGE_BYTES)

    def add(self, image: Image) -> None:
        self._images.put(image.digest[: tiles.KEY_DIGITS], image, len(image.data))

    def __getitem__(self, key: str) -> Image:
        """The image whose digest starts with `key`, which is how a tile's id names it."""
        image = self._images.get(key)
        if not image:
            raise InputError(f"the image {key} is no longer kept: it belongs in the folder `images` beside the trace")
        return image


class Vision:
    """A projector under some settings, which turns images into ids and ids into rows. `stamp` changes with its file."""

    def __init__(
        self, header: Header, stamp: object, model: Model, settings: Settings, images: ImageStore, device: Device | None
    ) -> None:
        if not header.is_projector:
            raise WrongProjector(f"{header.path} is not a projector; a whole model goes to -m")
        self.header = header
        self.device = device
        self._images = images
        self._projector = Projector(header.path, model, settings, device, warm_up=device is not None)
        # All that the rows depend on, beside the image. Its repr goes into the names of files in the disk cache.
        self._projector_key = (
            stamp,
            lib.build(),
            device.description if device else None,
            settings.flash_attn,
            settings.image_min_tokens,
            settings.image_max_tokens,
        )
        self._layouts_by_size: dict[tuple[int, int], ImageLayout] = {}

        # One image stays preprocessed while its tiles are encoded, which happens a call at a time.
        self._preprocessed_key: str | None = None
        self._preprocessed_tiles: list[MtmdChunk] = []
        self._preprocessing = ExitStack()

    def close(self) -> None:
        self._release_preprocessed()
        self._projector.close()

    def ids(self, image: Image) -> list[int]:
        """The ids of an image's tiles, with the tokens that the model wants around and between them."""
        layout = self._layout(image)
        if len(layout.tiles) > tiles.MOST_TILES:
            raise InputError(f"{image.name} makes over {tiles.MOST_TILES} tiles: lower --image-max-tokens")
        self._images.add(image)
        ids: list[int] = []
        tile_number = 0
        for piece in layout.pieces:
            if isinstance(piece, TileLayout):
                ids += [tiles.tile_id(image.digest, tile_number)] * piece.row_count
                tile_number += 1
            else:
                ids += piece
        return ids

    def images_in(self, ids: list[int]) -> list[PromptImage]:
        """The images in a prompt, in order."""
        images = []
        for tile_id, row_count in _tile_runs(ids):
            image_key, tile_number = tiles.tile_of(tile_id)
            if tile_number != 0:
                continue
            image = self._images[image_key]
            layout = self._layout(image)
            first_tile = layout.tiles[0]
            total_rows = sum(tile.row_count for tile in layout.tiles)
            description = PromptImage(
                image.digest, image.name, image.size, layout.scaled_size, layout.views, total_rows, first_tile.causal
            )
            copies = row_count // first_tile.row_count  # an image of one tile may follow itself
            images += [description] * copies
        return images

    def check_tiles(self, ids: list[int], batch: int, ubatch: int) -> None:
        """Refuse a prompt with a tile that this projector does not make, or that a micro-batch must hold and cannot."""
        for tile_id, row_count in _tile_runs(ids):
            layout = self._tile_layout(tile_id, row_count)
            needed = layout.row_count
            if not layout.causal and needed > ubatch:
                raise InputError(
                    f"this model reads the {needed} tokens of an image in one micro-batch, and that holds "
                    f"{ubatch}: use -ub {needed} -b {max(needed, batch)}, or --image-max-tokens"
                )

    def tile(self, token: int, count: int) -> Tile:
        """The tile that `count` of this id stand for. Its rows come from memory, from disk, or else the projector."""
        layout = self._tile_layout(token, count)
        key = (self._projector_key, token)
        disk_cache = self._images.disk_cache
        encode_ms = None

        rows = self._images.rows.get(key)
        if rows is None and disk_cache:
            data = disk_cache.get(key)
            if data:
                rows = np.frombuffer(data, np.float32).reshape(layout.row_count, -1)
        if rows is None:
            began = time.perf_counter()
            rows = self._encode(token)
            encode_ms = round((time.perf_counter() - began) * 1000, 3)

        self._images.rows.put(key, rows, rows.nbytes)
        if disk_cache and not disk_cache.holds(key) and np.isfinite(rows).all():
            disk_cache.put(key, rows.tobytes())
        return Tile(layout, rows, encode_ms)

    def _layout(self, image: Image) -> ImageLayout:
        if image.size not in self._layouts_by_size:
            self._layouts_by_size[image.size] = self._projector.layout(image.size)
        return self._layouts_by_size[image.size]

    def _tile_layout(self, tile_id: int, row_count: int) -> TileLayout:
        """The layout of the tile that `row_count` of this id stand for, once or several times over."""
        image_key, tile_number = tiles.tile_of(tile_id)
        image = self._images[image_key]
        layouts = self._layout(image).tiles
        if tile_number >= len(layouts) or row_count % layouts[tile_number].row_count:
            raise InputError(
                f"this projector, with these limits, cuts {image.name} into other tiles than were recorded"
            )
        return layouts[tile_number]

    def _encode(self, tile_id: int) -> Floats:
        image_key, tile_number = tiles.tile_of(tile_id)
        if self._preprocessed_key != image_key:
            self._preprocess(image_key)
        rows = self._projector.encode(self._preprocessed_tiles[tile_number])
        if tile_number == len(self._preprocessed_tiles) - 1:
            self._release_preprocessed()
        return rows

    def _preprocess(self, image_key: str) -> None:
        self._release_preprocessed()
        image = self._images[image_key]
        pixels = image.pixels()
        if pixels.size != image.size:
            raise InputError(f"{image.name} is not of the size that was recorded")
        preprocessed = self._projector.preprocess(pixels.size, pixels.tobytes())
        self._preprocessed_tiles = self._preprocessing.enter_context(preprocessed)
        self._preprocessed_key = image_key

    def _release_preprocessed(self) -> None:
        self._preprocessed_key = None
        self._preprocessed_tiles = []
        self._preprocessing.close()


def _tile_runs(ids: list[int]) -> Iterator[tuple[int, int]]:
    """The id and the length of each run of one tile's id."""
    for start, end in tiles.spans(ids, size=len(ids)):
        if ids[start] < 0:
            yield ids[start], end - start
