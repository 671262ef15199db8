"""The images of traces: one file each, named by its digest, in a folder beside them."""

import base64
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError
from tokenglass.configs.files import read_bytes, replace_file
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Image, tiles
from tokenglass.engine.remote.apis import BARE_IMAGE_KEYS
from tokenglass.engine.text.images import BYTES_LIMIT, from_bytes

FOLDER = "images"
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
_SHORTEST = 1024  # characters of base64 that are worth a file
Place = list[str | int]  # the keys and indexes that lead to a value in a request's body


def _earlier(trace: Path, recording: Recording) -> Iterator[Path]:
    """What the context held before this request, which a replay must feed it again."""
    history = recording.prompt.history if recording.prompt else []
    keys = tiles.keys_in(token for step in history for token in step.tokens[:1])
    for key in keys - {image.digest[: tiles.KEY_DIGITS] for image in recording.request.images}:
        yield from (trace.parent / FOLDER).glob(f"{key}*")


def keep(trace: Path, files: dict[str, bytes]) -> None:
    """Store the images that are not there yet, by their digests. Raises OSError."""
    for digest, data in files.items():
        file = trace.parent / FOLDER / digest
        if data and not file.exists():
            file.parent.mkdir(exist_ok=True, mode=0o700)
            replace_file(file, data, private=True)


class Detached:
    """A request's `body` with its images cut out. `places` says where each was, and `files` has them by digest."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.places: list[dict[str, Any]] = []
        self.files: dict[str, bytes] = {}
        self.body = self._without_images(body, [])

    def _without_images(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._without_images(inner, [*place, key]) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._without_images(inner, [*place, index]) for index, inner in enumerate(value)]
        if isinstance(value, str) and len(value) >= _SHORTEST:
            return self._cut(value, place)
        return value

    def _cut(self, text: str, place: Place) -> str:
        """What stays of the text: the start of its data: URL. It stays whole unless it can be rebuilt exactly."""
        url = _DATA_URL.match(text)
        if not url and not any(key in BARE_IMAGE_KEYS for key in place[-2:]):
            return text
        start = url[0] if url else ""
        try:
            data = base64.b64decode(text[len(start) :], validate=True)
        except ValueError:
            return text
        if start + base64.b64encode(data).decode() != text or len(data) > BYTES_LIMIT:
            return text
        digest = hashlib.sha256(data).hexdigest()
        self.files[digest] = data
        self.places.append({"place": place, "digest": digest})
        return start


def attach(trace: Path, body: dict[str, Any], places: list[dict[str, Any]]) -> int:
    """Put the images back into a body. Returns how many are missing."""
    missing = 0
    for image in places:
        *way, last = image["place"]
        data = fetch(trace, image["digest"])
        reduce(getitem, way, body)[last] += base64.b64encode(data).decode()
        missing += not data
    return missing


def fetch(trace: Path, digest: str) -> bytes:
    """Empty if it is gone or damaged."""
    if not re.fullmatch("[0-9a-f]{64}", digest):  # a trace may come from anyone, and must name no other file
        return b""
    with suppress(InputError):
        if hashlib.sha256(data := read_bytes(trace.parent / FOLDER / digest, BYTES_LIMIT)).hexdigest() == digest:
            return data
    return b""


def earlier(trace: Path, recording: Recording) -> list[Image]:
    return [from_bytes(data) for file in _earlier(trace, recording) if (data := fetch(trace, file.name))]
