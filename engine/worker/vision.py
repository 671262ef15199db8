"""Images in the worker: the ids that stand for each, and the rows behind those ids, which are made once."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from tokenglass.configs import MIB, InputError, Settings
from tokenglass.engine import tiles
from tokenglass.engine.events import Seen
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native import lib
from tokenglass.engine.native.graph import Floats
from tokenglass.engine.native.projector import Cut, Projector, Shape
from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.images import Image
from tokenglass.engine.worker.model import Model

T = TypeVar("T")


class _Recent(Generic[T]):
    """The values last put, up to a number of bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._items = limit, dict[object, tuple[T, int]]()

    def get(self, key: object) -> T | None:
        return self._items[key][0] if key in self._items else None

    def put(self, key: object, value: T, size: int) -> None:
        self._items.pop(key, None)
        self._items[key] = value, size
        while len(self._items) > 1 and sum(size for _, size in self._items.values()) > self._limit:
            del self._items[next(iter(self._items))]


class Gallery:
    """What the worker has been shown and has encoded. It outlives a model."""

    def __init__(self) -> None:
        self._images, self.rows = _Recent[Image](1024 * MIB), _Recent[Floats](512 * MIB)
        self.shelf: DiskCache | None = None  # of the conversation that is being served

    def add(self, image: Image) -> None:
        self._images.put(image.digest[: tiles.KEY_DIGITS], image, len(image.data))

    def __getitem__(self, key: str) -> Image:
        if not (image := self._images.get(key)):
            raise InputError(f"the image {key} is no longer kept: it belongs in the folder `images` beside the trace")
        return image


@dataclass
class Tile:
    shape: Shape
    rows: Floats
    encode_ms: float | None  # None if the rows were kept from before


class Vision:
    """A projector under some settings. `stamp` changes with its file."""

    def __init__(self, header: Header, stamp: object, model: Model, settings: Settings, gallery: Gallery) -> None:
        if header.architecture != "clip":
            raise InputError(f"{header.path} is not a projector; a whole model goes to -m")
        self.header, self._gallery, self._projector = header, gallery, Projector(header.path, model, settings)
        device = model.devices[0].description if model.devices and settings.mmproj_offload else None
        self._key = (
            stamp,
            lib.build(),
            device,
            settings.flash_attn,
            settings.image_min_tokens,
            settings.image_max_tokens,
        )
        self._cuts: dict[tuple[int, int], Cut] = {}
        self._prepared: tuple[str, list[Any]] = "", []
        self._stack = ExitStack()

    def close(self) -> None:
        self._stack.close()
        self._projector.close()

    def _cut(self, image: Image) -> Cut:
        if image.size not in self._cuts:
            self._cuts[image.size] = self._projector.cut(image.size)
        return self._cuts[image.size]

    def _shapes(self, image: Image) -> list[Shape]:
        return [piece for piece in self._cut(image).pieces if isinstance(piece, Shape)]

    def ids(self, image: Image) -> list[int]:
        """With the tokens that the model wants around and between the tiles."""
        if len(self._shapes(image)) > tiles.MOST_TILES:
            raise InputError(f"{image.name} makes over {tiles.MOST_TILES} tiles: lower --image-max-tokens")
        self._gallery.add(image)
        ids, numbers = list[int](), iter(range(tiles.MOST_TILES))
        for piece in self._cut(image).pieces:
            ids += [tiles.tile_id(image.digest, next(numbers))] * piece.count if isinstance(piece, Shape) else piece
        return ids

    def seen(self, ids: list[int]) -> list[Seen]:
        """The images in a prompt, in order."""
        found = []
        for start, end in tiles.spans(ids, len(ids)):
            if ids[start] < 0 and not tiles.tile_of(ids[start])[1]:
                image = self._gallery[tiles.tile_of(ids[start])[0]]
                cut, shapes = self._cut(image), self._shapes(image)
                one = Seen(image.digest, image.name, image.size, cut.seen, cut.views, sum(s.count for s in shapes))
                found += [replace(one, causal=shapes[0].causal)] * ((end - start) // shapes[0].count)
        return found

    def shape(self, token: int, count: int) -> Shape:
        """Of the tile that `count` of this id stand for, once or several times over."""
        key, number = tiles.tile_of(token)
        shapes = self._shapes(image := self._gallery[key])
        if number >= len(shapes) or count % shapes[number].count:
            raise InputError(
                f"this projector, with these limits, cuts {image.name} into other tiles than were recorded"
            )
        return shapes[number]

    def tile(self, token: int, count: int) -> Tile:
        shape, key, shelf = self.shape(token, count), (self._key, token), self._gallery.shelf
        rows, elapsed = self._gallery.rows.get(key), None
        if rows is None and shelf and (kept := shelf.get(key)):
            rows = np.frombuffer(kept, np.float32).reshape(shape.count, -1)
        if rows is None:
            began = time.perf_counter()
            rows = self._encode(*tiles.tile_of(token))
            elapsed = round((time.perf_counter() - began) * 1000, 3)
        self._gallery.rows.put(key, rows, rows.nbytes)
        if shelf and not shelf.holds(key) and np.isfinite(rows).all():
            shelf.put(key, rows.tobytes())
        return Tile(shape, rows, elapsed)

    def _encode(self, key: str, number: int) -> Floats:
        if self._prepared[0] != key:
            self._release()
            if (pixels := (image := self._gallery[key]).pixels()).size != image.size:
                raise InputError(f"{image.name} is not of the size that was recorded")
            self._prepared = key, self._stack.enter_context(self._projector.encoding(pixels.size, pixels.tobytes()))
        rows = self._projector.encode(self._prepared[1][number])
        if number + 1 == len(self._prepared[1]):
            self._release()
        return rows

    def _release(self) -> None:
        self._prepared = "", []
        self._stack.close()
