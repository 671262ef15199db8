"""From network reads to JSON objects: server-sent events, lines of JSON, or one plain body."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from tokenglass.configs import MIB, EngineError
from tokenglass.engine.remote.errors import INSIDE_A_REPLY, error_text, refusal
from tokenglass.engine.remote.secret import Secret

Read = tuple[bytes, float]  # some bytes, and the milliseconds from the request to their arrival
TimedRecord = tuple[dict[str, Any] | None, float]  # an object, or None where the server marked the end; and its time

EVENT_LIMIT = 8 * MIB
CUT = "the connection to the server was cut before the reply ended"

_NEWLINE = re.compile(rb"\r\n|\r|\n")
_END_MARK = b"[DONE]"


class _ServerSentEvent(NamedTuple):
    name: bytes
    data: bytes
    time: float


def parse(data: bytes, secret: Secret) -> dict[str, Any]:
    """The JSON object in these bytes. Raises Refused if it is an error, and EngineError if it is no object.

    Bytes that are not UTF-8 survive as surrogate escapes, since the next chunk may complete them.
    """
    try:
        record = json.loads(data.decode(errors="surrogateescape"), strict=False, object_hook=secret.mask_values)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        text = secret.mask(data.decode(errors="replace"))
        raise EngineError(f"the server sent something other than a JSON object: {text[:80]!r}")
    if record.get("error") or record.get("object") == "error":
        raise refusal(INSIDE_A_REPLY, secret.mask(error_text(record)))
    return record


def json_or_none(data: bytes) -> Any:
    try:
        return json.loads(data.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None


def json_or_text(data: bytes) -> Any:
    return json_or_none(data) or data.decode(errors="replace")


def records(reads: Iterable[Read], secret: Secret, *, lines: bool = False) -> Iterator[TimedRecord]:
    """Each object of a response. Unless it is `lines` of JSON, its first bytes tell whether it is a stream."""
    if lines:
        for line, time in split_lines(reads):
            if line.strip():
                yield parse(line, secret), time
        return

    reads = iter(reads)
    first_data, first_time = next(((data, time) for data, time in reads if data.strip()), (b"", 0.0))
    reads = chain([(first_data, first_time)], reads)
    if first_data.lstrip().startswith((b"{", b"<")):  # JSON, or a page of HTML for `parse` to quote
        yield from _plain_body(list(reads), secret)
    else:
        yield from _event_stream(reads, secret)


def _plain_body(reads: list[Read], secret: Secret) -> Iterator[TimedRecord]:
    _, end_time = reads[-1]
    yield parse(b"".join(data for data, _ in reads), secret), end_time
    yield None, end_time


def _event_stream(reads: Iterable[Read], secret: Secret) -> Iterator[TimedRecord]:
    for event in _server_sent_events(split_lines(reads)):
        if event.data == _END_MARK:
            yield None, event.time
            return
        if event.name == b"error":
            raise refusal(INSIDE_A_REPLY, secret.mask(error_text(json_or_text(event.data))))
        if event.data and event.name != b"ping":
            yield parse(event.data, secret), event.time


def split_lines(reads: Iterable[Read], limit: int = 0) -> Iterator[Read]:
    """Each line without its ending, at the time of the read that ended it. `limit` replaces EVENT_LIMIT."""
    unfinished = bytearray()
    after_return = False  # the last read may have ended between the two bytes of a CRLF
    time = 0.0
    for data, time in reads:
        *finished, rest = _NEWLINE.split(data.removeprefix(b"\n") if after_return else data)
        if data:
            after_return = data.endswith(b"\r")
        for line in finished:
            yield bytes(unfinished) + line, time
            unfinished.clear()
        unfinished += rest
        _require_within(unfinished, limit or EVENT_LIMIT)
    if unfinished:
        yield bytes(unfinished), time


def _server_sent_events(lines: Iterable[Read]) -> Iterator[_ServerSentEvent]:
    """The events in these lines. A data line that is whole goes at once, as some servers leave out the blank line."""
    name = b""
    data = bytearray()
    for line, time in lines:
        field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        value = value.strip()
        if not line:
            yield _ServerSentEvent(name, bytes(data).strip(), time)
            name = b""
            data.clear()
        elif field == b"event":
            name = value
        elif field == b"error":  # older llama-server builds
            yield _ServerSentEvent(field, value, time)
        elif field == b"data" and not data and _is_whole(value):
            yield _ServerSentEvent(name, value, time)
        elif field == b"data":
            data += value + b"\n"
            _require_within(data, EVENT_LIMIT)
    if data:
        raise EngineError(CUT)


def _is_whole(data: bytes) -> bool:
    return data in (b"", _END_MARK) or json_or_none(data) is not None


def _require_within(data: bytearray, limit: int) -> None:
    if len(data) > limit:
        raise EngineError(f"the server sent a chunk over the limit of {limit // MIB} MiB")
