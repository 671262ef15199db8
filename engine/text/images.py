"""An image in a message: the file as it came, and the upright RGB pixels that a model is shown."""

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import unquote, urlsplit

from tokenglass.configs import MIB, InputError, one_line
from tokenglass.configs.files import read_bytes

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

BYTES_LIMIT, PIXEL_LIMIT = 64 * MIB, 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_PHOTO = 4_000_000  # pixels from which a JPEG is sent as one again, since its PNG would pass servers' limits
_measured: dict[str, tuple[tuple[int, int], int]] = {}  # size and frames by digest: every turn sends every image again


@dataclass(frozen=True)
class Image:
    digest: str  # SHA-256 of the data: a path says nothing about what it holds now
    name: str
    size: tuple[int, int]  # upright
    data: bytes = field(repr=False, compare=False)  # empty if a trace has outlived it
    frames: int = field(default=1, compare=False)
    text: ClassVar[str] = ""

    def __str__(self) -> str:
        return ""

    @property
    def label(self) -> str:
        return "{}, {}×{}".format(self.name, *self.size)

    @property
    def notice(self) -> str | None:
        return f"{self.name} has {self.frames} frames, and the model sees the first." if self.frames > 1 else None

    def pixels(self, about: int | None = None) -> "Pixels":
        """Transparency shows white, as in transformers. A JPEG is decoded faster if a side of `about` will do."""
        from PIL import Image as pillow
        from PIL import ImageOps

        with _opened(self.data, self.name) as file:
            if about:
                file.draft(None, (about, about))
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                picture = picture.convert("I").point(lambda value: value * (1 / 257) + 0.5)
            if picture.has_transparency_data:
                picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            return picture.convert("RGB")

    @lru_cache(maxsize=16)  # noqa: B019  (every turn sends every image)
    def url(self) -> str:
        """For a server, which may know neither the format nor EXIF. EXIF can also say where a photo was taken."""
        with _opened(self.data, self.name) as file:
            plain = file.format in ("PNG", "JPEG") and file.mode == "RGB" and not file.has_transparency_data
            photo, kind, data = file.format in ("JPEG", "MPO"), str(file.format), self.data
            if not plain or file.getexif() or "xmp" in file.info or self.frames > 1:
                kind, pixels = "JPEG" if photo and file.width * file.height > _PHOTO else "PNG", self.pixels()
                pixels.info.clear()
                pixels.save(buffer := io.BytesIO(), kind, quality=95, subsampling=0, compress_level=3)
                data = buffer.getvalue()
        return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


@contextmanager
def _opened(data: bytes, name: str) -> Iterator["Pixels"]:
    from PIL import Image as pillow
    from PIL import UnidentifiedImageError

    too_large = f"over the limit of {PIXEL_LIMIT // 10**6} million pixels; scale it down"
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(io.BytesIO(data), formats=FORMATS) as file:
            if file.width * file.height > PIXEL_LIMIT:
                raise InputError(f"{name} is {file.width}×{file.height}, {too_large}")
            yield file
    except InputError:
        raise
    except pillow.DecompressionBombError:
        raise InputError(f"{name} is {too_large}") from None
    except UnidentifiedImageError:
        cause = (
            f"is not an image in a known format ({', '.join(FORMATS)})" if data else "is empty, or is no longer kept"
        )
        raise InputError(f"{name} {cause}") from None
    except Exception as error:  # a decoder raises whatever a damaged file leads it to
        raise InputError(f"{name} is a damaged image: {one_line(str(error), 120)}") from None


def from_bytes(data: bytes, name: str = "image") -> Image:
    """It is decoded once, so that a damaged file is refused before anything is sent."""
    name = one_line(name.encode(errors="replace").decode(), 80)
    if len(data) > BYTES_LIMIT:
        raise InputError(f"{name} is over the limit of {BYTES_LIMIT // MIB} MiB")
    digest = hashlib.sha256(data).hexdigest()
    if digest not in _measured:
        with _opened(data, name) as file:
            frames = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)  # a phone's others are depth maps
        _measured[digest] = Image(digest, name, (0, 0), data).pixels().size, frames
    size, frames = _measured[digest]
    return Image(digest, name, size, data, frames)


def read_image(place: str | Path, folder: Path | None = Path()) -> Image:
    """From a `data:` URL, or from a path or `file:` URL, which starts at `folder`. With None, no file is read."""
    scheme = str(place)[:8].lower()
    if scheme.startswith("data:"):
        try:
            return from_bytes(base64.b64decode(unquote(str(place).partition(";base64,")[2]) + "=="))
        except (InputError, ValueError) as error:
            raise InputError(f"the data: URL does not hold an image in base64: {error}") from None
    if scheme.startswith(("http:", "https:", "ftp:")) or folder is None:
        raise InputError(f"a web address is never fetched; save {one_line(str(place), 80)} and give the file")
    path = folder / os.path.expanduser(unquote(urlsplit(str(place)).path) if scheme.startswith("file:") else place)
    return from_bytes(read_bytes(path, BYTES_LIMIT), path.name)
