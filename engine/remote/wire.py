"""From network reads to JSON objects: server-sent events, or one plain body."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tokenglass.configs import MIB, EngineError
from tokenglass.engine.remote.errors import refusal, words
from tokenglass.engine.remote.secret import Secret

Read = tuple[bytes, float]  # and the milliseconds since the request
EVENT_LIMIT = 8 * MIB
CUT = "the connection to the server was cut before the reply ended"
_NEWLINE = re.compile(rb"\r\n|\r|\n")


def parse(data: bytes, secret: Secret) -> dict[str, Any]:
    """Bytes that are not UTF-8 survive as surrogate escapes, since the next chunk may complete them."""
    try:
        record = json.loads(data.decode(errors="surrogateescape"), strict=False, object_hook=secret.mask_values)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise EngineError(f"the server sent something other than a JSON object: {_shown(data, secret)[:80]!r}")
    if record.get("error") or record.get("object") == "error":
        raise refusal(200, secret.mask(words(record)))
    return record


def _shown(data: bytes, secret: Secret) -> str:
    return secret.mask(data.decode(errors="replace"))


def records(
    reads: Iterable[Read], secret: Secret, lines: bool = False
) -> Iterator[tuple[dict[str, Any] | None, float]]:
    """Each object with its time of arrival. None says that the server marked the end. `lines` is Ollama's stream."""
    if lines:
        yield from ((parse(line, secret), arrived) for line, arrived in split_lines(reads) if line.strip())
        return
    reads = iter(reads)
    first, time = next((read for read in reads if read[0].strip()), (b"", 0.0))
    if first.lstrip()[:1] in (b"{", b"<"):
        whole = [(first, time), *reads]
        yield parse(b"".join(data for data, _ in whole), secret), whole[-1][1]
        yield None, whole[-1][1]
        return
    for name, data, arrived in _events(split_lines(chain([(first, time)], reads))):
        if data == b"[DONE]":
            yield None, arrived
            return
        if name == b"error":
            raise refusal(200, secret.mask(words(loaded(data) or data.decode(errors="replace"))))
        if data and name != b"ping":
            yield parse(data, secret), arrived


def loaded(data: bytes) -> Any:
    try:
        return json.loads(data.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None


def split_lines(reads: Iterable[Read], limit: int = 0) -> Iterator[Read]:
    rest, after_return, time = bytearray(), False, 0.0
    for data, time in reads:
        *ended, last = _NEWLINE.split(data.removeprefix(b"\n") if after_return else data)
        after_return = data.endswith(b"\r") if data else after_return
        for line in ended:
            yield bytes(rest) + line, time
            rest.clear()
        rest += last
        _bound(rest, limit or EVENT_LIMIT)
    if rest:
        yield bytes(rest), time


def _events(lines: Iterable[Read]) -> Iterator[tuple[bytes, bytes, float]]:
    """A data line that is whole by itself goes at once, because some servers leave out the blank line."""
    name, data = b"", bytearray()
    for line, time in lines:
        field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        value = value.strip()
        if not line:
            yield name, bytes(data).strip(), time
            name, data = b"", bytearray()
        elif field == b"event":
            name = value
        elif field == b"error":  # older llama-server builds
            yield field, value, time
        elif field == b"data" and not data and (value in (b"", b"[DONE]") or loaded(value) is not None):
            yield name, value, time
        elif field == b"data":
            data += value + b"\n"
            _bound(data, EVENT_LIMIT)
    if data:
        raise EngineError(CUT)


def _bound(data: bytearray, limit: int) -> None:
    if len(data) > limit:
        raise EngineError(f"the server sent a chunk over the limit of {limit // MIB} MiB")
