"""The images of traces: one file each, named by its digest, in a folder beside them."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.configs.files import read_bytes
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Image, tiles
from tokenglass.engine.text.images import BYTES_LIMIT, from_bytes

FOLDER = "images"


def _earlier(trace: Path, recording: Recording) -> Iterator[Path]:
    """What the context held before this request, which a replay must feed it again."""
    history = recording.prompt.history if recording.prompt else []
    keys = tiles.keys_in(token for step in history for token in step.tokens[:1])
    for key in keys - {image.digest[: tiles.KEY_DIGITS] for image in recording.request.images}:
        yield from (trace.parent / FOLDER).glob(f"{key}*")


def keep(trace: Path, recording: Recording) -> None:
    """Each file is left newer than the trace, so it is pruned after the last trace that needs it. Raises OSError."""
    for image in recording.request.images:
        if (file := trace.parent / FOLDER / image.digest).exists():
            file.touch()
        elif image.data:
            file.parent.mkdir(exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
                draft.write(image.data)
            os.replace(draft.name, file)
    for file in _earlier(trace, recording):
        file.touch()


def fetch(trace: Path, digest: str) -> bytes:
    """Empty if it is gone or damaged."""
    with suppress(InputError):
        if hashlib.sha256(data := read_bytes(trace.parent / FOLDER / digest, BYTES_LIMIT)).hexdigest() == digest:
            return data
    return b""


def earlier(trace: Path, recording: Recording) -> list[Image]:
    return [from_bytes(data) for file in _earlier(trace, recording) if (data := fetch(trace, file.name))]
