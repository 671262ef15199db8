"""An image in a message: the file as it came, and the upright RGB pixels that a model is shown.

Pillow is imported only where an image is opened, so that a chat without images does not wait for it.
"""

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
from typing import TYPE_CHECKING, ClassVar, NamedTuple
from urllib.parse import unquote, urlsplit

from tokenglass.configs import MIB, InputError, one_line
from tokenglass.configs.files import read_bytes

if TYPE_CHECKING:
    import PIL.Image

BYTES_LIMIT = 64 * MIB
PIXEL_LIMIT = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

_LARGE_PHOTO_PIXELS = 4_000_000  # a larger JPEG is sent as a JPEG again, since its PNG would pass servers' limits
_16_TO_8_BITS = 1 / 257  # 65,535 becomes 255
_NAME_WIDTH = 80  # characters of a name or an address that are kept
_ERROR_WIDTH = 120  # characters of a decoder's error that are shown


@dataclass(frozen=True)
class Image:
    """An image as a part of a message. Make one with `read_image` or `from_bytes`."""

    digest: str  # SHA-256 of the data: a path says nothing about what it holds now
    name: str
    size: tuple[int, int]  # width and height, once it is upright
    data: bytes = field(repr=False, compare=False)  # the file; empty if a trace has outlived it
    frames: int = field(default=1, compare=False)
    text: ClassVar[str] = ""  # every part has a text

    def __str__(self) -> str:
        return ""

    @property
    def label(self) -> str:
        width, height = self.size
        return f"{self.name}, {width}×{height}"

    @property
    def notice(self) -> str | None:
        """What the user should be told about how the model sees this image, if anything."""
        if self.frames > 1:
            return f"{self.name} has {self.frames} frames, and the model sees the first."
        return None

    def pixels(self, about: int | None = None) -> "PIL.Image.Image":
        """Decode the first frame as upright RGB. A JPEG is decoded faster if a side of `about` pixels will do."""
        return _decode(self.data, self.name, about)

    @lru_cache(maxsize=16)  # noqa: B019  (every turn sends every image)
    def url(self) -> str:
        """The image as a `data:` URL for a server.

        Anything but a plain PNG or JPEG is encoded anew. A server may know neither the format nor EXIF, and EXIF can
        also say where a photo was taken.
        """
        with _open(self.data, self.name) as file:
            if _is_plain_rgb(file) and self.frames <= 1:
                file_format = str(file.format)
                data = self.data
            else:
                is_large_photo = file.format in ("JPEG", "MPO") and file.width * file.height > _LARGE_PHOTO_PIXELS
                file_format = "JPEG" if is_large_photo else "PNG"
                data = _encode_without_metadata(self.pixels(), file_format)
        return f"data:image/{file_format.lower()};base64,{base64.b64encode(data).decode()}"


class _Measures(NamedTuple):
    size: tuple[int, int]
    frames: int


_measures_by_digest: dict[str, _Measures] = {}  # every turn sends every image again


def read_image(place: str | Path, folder: Path | None = Path()) -> Image:
    """Read an image from a `data:` URL, a `file:` URL or a path.

    A relative path starts at `folder`. If that is None, no file is read.
    """
    address = str(place)
    scheme = address[: len("https://")].lower()
    if scheme.startswith("data:"):
        return _from_data_url(address)
    if scheme.startswith(("http:", "https:", "ftp:")) or folder is None:
        raise InputError(f"a web address is never fetched; save {one_line(address, _NAME_WIDTH)} and give the file")
    if scheme.startswith("file:"):
        from urllib.request import url2pathname  # which is slow to import

        address = url2pathname(urlsplit(address).path)
    path = folder / os.path.expanduser(address)
    return from_bytes(read_bytes(path, BYTES_LIMIT), path.name)


def _from_data_url(url: str) -> Image:
    _, _, encoded = url.partition(";base64,")
    try:
        data = base64.b64decode(unquote(encoded) + "==")  # its padding may be missing, and too much does no harm
        return from_bytes(data)
    except (InputError, ValueError) as error:
        raise InputError(f"the data: URL does not hold an image in base64: {error}") from None


def from_bytes(data: bytes, name: str = "image") -> Image:
    """Make an image of a file's bytes. It is decoded once, so that a damaged file is refused before it is sent."""
    name = one_line(name.encode(errors="replace").decode(), _NAME_WIDTH)
    if len(data) > BYTES_LIMIT:
        raise InputError(f"{name} is over the limit of {BYTES_LIMIT // MIB} MiB")
    digest = hashlib.sha256(data).hexdigest()
    if digest not in _measures_by_digest:
        _measures_by_digest[digest] = _measure(data, name)
    size, frames = _measures_by_digest[digest]
    return Image(digest, name, size, data, frames)


def _measure(data: bytes, name: str) -> _Measures:
    with _open(data, name) as file:
        is_phone_photo = file.format == "MPO"  # its further frames are depth maps
        frames = 1 if is_phone_photo else getattr(file, "n_frames", 1)
    return _Measures(_decode(data, name).size, frames)


def _decode(data: bytes, name: str, about: int | None = None) -> "PIL.Image.Image":
    """Decode a file's first frame as upright RGB. Transparency shows white, as it does in transformers."""
    import PIL.Image
    import PIL.ImageOps

    with _open(data, name) as file:
        if about:
            file.draft(None, (about, about))
        picture = PIL.ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            picture = picture.convert("I").point(lambda value: value * _16_TO_8_BITS + 0.5)
        if picture.has_transparency_data:
            background = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(background, picture.convert("RGBA"))
        return picture.convert("RGB")


def _is_plain_rgb(file: "PIL.Image.Image") -> bool:
    """Whether the file is an opaque RGB PNG or JPEG with no EXIF or XMP."""
    if file.format not in ("PNG", "JPEG") or file.mode != "RGB" or file.has_transparency_data:
        return False
    return not file.getexif() and "xmp" not in file.info


def _encode_without_metadata(pixels: "PIL.Image.Image", file_format: str) -> bytes:
    pixels.info.clear()
    buffer = io.BytesIO()
    pixels.save(buffer, file_format, quality=95, subsampling=0, compress_level=3)  # each format takes its own options
    return buffer.getvalue()


@contextmanager
def _open(data: bytes, name: str) -> Iterator["PIL.Image.Image"]:
    """Open a file with Pillow, within the limit on pixels. Any failure, also inside the block, is an InputError."""
    import PIL.Image

    too_large = f"over the limit of {PIXEL_LIMIT // 10**6} million pixels; scale it down"
    try:
        with warnings.catch_warnings(action="ignore"), PIL.Image.open(io.BytesIO(data), formats=FORMATS) as file:
            if file.width * file.height > PIXEL_LIMIT:
                raise InputError(f"{name} is {file.width}×{file.height}, {too_large}")
            yield file
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{name} is {too_large}") from None
    except PIL.UnidentifiedImageError:
        if not data:
            raise InputError(f"{name} is empty, or is no longer kept") from None
        raise InputError(f"{name} is not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # a decoder raises whatever a damaged file leads it to
        raise InputError(f"{name} is a damaged image: {one_line(str(error), _ERROR_WIDTH)}") from None
