"""The traces on disk, and what can be told of each without reading its events."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenglass.configs import paths
from tokenglass.engine import tiles

_FINDING = re.compile(rb'\n\{"type":"finding","kind":"(\w+)"')
_IMAGE = re.compile(rb'"digest":"([0-9a-f]{64})"')
_IMAGE_IN_HISTORY = re.compile(rb",\[(-\d{1,16})[,\]]")  # a call whose tokens are a tile's


def stored() -> list[Path]:
    """The traces, newest first."""
    return sorted(paths.traces_dir().glob("[0-9]*-[0-9]*-[0-9]*-????.jsonl"), reverse=True)


@dataclass
class Outline:
    path: Path
    size: int
    begun: bool  # it has more than a full disk or a kill leaves at the start
    ended: bool  # it has its last event, and so its findings
    failed: bool
    findings: set[str]  # their kinds, as they were recorded
    has_verdict: bool
    images: set[str]  # the start of the digest of each one that it needs
    model: str  # the names that it was loaded under


def outline(path: Path) -> Outline:
    """By searching its bytes: a line starts with its type, and no text inside has a raw newline or quote."""
    try:
        data = path.read_bytes()
    except OSError:  # another instance may have deleted it
        data = b""
    images = {digest[: tiles.KEY_DIGITS].decode() for digest in _IMAGE.findall(data)}
    images |= tiles.keys_in(map(int, _IMAGE_IN_HISTORY.findall(data)))
    failed = bool(_line(data, "failed"))
    return Outline(
        path=path,
        size=len(data),
        begun=failed or any(_line(data, kind) for kind in ("prompt", "document")),
        ended=failed or bool(_line(data, "done")),
        failed=failed,
        findings={kind.decode() for kind in _FINDING.findall(data)},
        has_verdict=bool(_line(data, "verdict")),
        images=images,
        model=_model(_line(data, "loaded")),
    )


def _line(data: bytes, kind: str) -> bytes:
    """The first whole line of this type after the header. Empty if there is none."""
    start = data.find(b'\n{"type":"%s"' % kind.encode())
    end = data.find(b"\n", start + 1)
    return data[start + 1 : end] if start >= 0 and end >= 0 else b""


def _model(loaded: bytes) -> str:
    with suppress(ValueError):
        record = json.loads(loaded)
        return f"{record.get('title') or record.get('name')} {record.get('quantisation') or ''}"
    return ""
