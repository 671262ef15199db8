"""The images of traces: one file each, named by its digest, in a folder beside them."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError
from tokenglass.configs.files import read_bytes, replace_file
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Image, tiles
from tokenglass.engine.remote.apis import BARE_IMAGE_KEYS
from tokenglass.engine.text.codec import IMAGE_DIGEST
from tokenglass.engine.text.images import BYTES_LIMIT, from_bytes

FOLDER = "images"
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
_MIN_BASE64 = 1024  # characters that are worth a file

Place = list[str | int]  # the keys and indexes that lead to a value in a request's body


def keep(trace: Path, data_by_digest: dict[str, bytes]) -> None:
    """Store the images that are not beside the trace yet. Raises OSError."""
    for digest, data in data_by_digest.items():
        file = trace.parent / FOLDER / digest
        if data and not file.exists():
            file.parent.mkdir(exist_ok=True, mode=0o700)
            replace_file(file, data, private=True)


def fetch(trace: Path, digest: str) -> bytes:
    """The bytes of an image beside a trace. Empty if it is gone or damaged."""
    if not IMAGE_DIGEST.fullmatch(digest):  # a trace may come from anyone, and must name no other file
        return b""
    try:
        data = read_bytes(trace.parent / FOLDER / digest, BYTES_LIMIT)
    except InputError:
        return b""
    return data if hashlib.sha256(data).hexdigest() == digest else b""


def earlier(trace: Path, recording: Recording) -> list[Image]:
    """The images that the context held before this request, which a replay must feed it again."""
    history = recording.prompt.history if recording.prompt else []
    keys_in_history = tiles.keys_in(step.tokens[0] for step in history if step.tokens)
    keys_in_request = {image.digest[: tiles.KEY_DIGITS] for image in recording.request.images}
    images = []
    for key in keys_in_history - keys_in_request:
        for file in (trace.parent / FOLDER).glob(f"{key}*"):
            data = fetch(trace, file.name)
            if data:
                images.append(from_bytes(data))
    return images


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
        if isinstance(value, str) and len(value) >= _MIN_BASE64:
            return self._cut(value, place)
        return value

    def _cut(self, text: str, place: Place) -> str:
        """Take the image out of a text, and return what stays: the start of its data: URL, if it has one.

        The text stays whole unless it is an image that can be rebuilt exactly.
        """
        url = _DATA_URL.match(text)
        if not url and not any(key in BARE_IMAGE_KEYS for key in place[-2:]):
            return text
        url_start = url[0] if url else ""
        encoded = text[len(url_start) :]
        try:
            data = base64.b64decode(encoded, validate=True)
        except ValueError:
            return text
        if base64.b64encode(data).decode() != encoded or len(data) > BYTES_LIMIT:
            return text
        digest = hashlib.sha256(data).hexdigest()
        self.files[digest] = data
        self.places.append({"place": place, "digest": digest})
        return url_start


def attach(trace: Path, body: dict[str, Any], places: list[dict[str, Any]]) -> int:
    """Put the images back into a body. Returns how many are missing."""
    missing = 0
    for image in places:
        *outer_keys, last_key = image["place"]
        data = fetch(trace, image["digest"])
        container = body
        for key in outer_keys:
            container = container[key]
        container[last_key] += base64.b64encode(data).decode()
        if not data:
            missing += 1
    return missing
