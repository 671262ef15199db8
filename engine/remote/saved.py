"""What the bytes of a saved response tell before its reply is read: its API, and any error."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tokenglass.configs import EngineError
from tokenglass.engine.remote import wire
from tokenglass.engine.remote.apis import api_of_response
from tokenglass.engine.remote.apis.api import Api, Record, records_in
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.secret import Secret

_EVENT_STREAM_STARTS = (b"data:", b"event:", b":")  # a line that starts with a colon is a keep-alive


class ResponseFormat(NamedTuple):
    """How to read a saved response."""

    api: Api
    streamed: bool
    is_certain: bool  # otherwise it could also be a model's own JSON
    is_lone_chunk: bool  # one piece of a stream, which says nothing of the whole reply


def response_format(data: bytes) -> ResponseFormat | None:
    """The format of a whole or streamed response. None if the bytes are no response in any of the APIs."""
    data = data.lstrip()
    if data.startswith(_EVENT_STREAM_STARTS):
        return _stream_format(data, lines=False)
    if not data.startswith(b"{"):
        return None
    whole = wire.json_or_none(data)
    if whole is None:
        return _stream_format(data, lines=True)
    api = api_of_response(whole)
    if api is None:
        return None
    return ResponseFormat(api, streamed=False, is_certain=api.is_envelope(whole), is_lone_chunk=api.is_chunk(whole))


def reported_error(data: bytes) -> str | None:
    """The error that a server reports in a whole response or in server-sent events, if it reports one."""
    if not data.lstrip().startswith((b"{", *_EVENT_STREAM_STARTS)):
        return None
    try:
        list(wire.records([(data, 0.0)], Secret(key="")))
    except Refused as error:
        return str(error)
    except EngineError:
        return None
    return None


def with_reply_exposed(data: bytes) -> bytes:
    """A whole response without what makes a reader pass over its reply: an error, or an only choice's index."""
    whole = wire.json_or_none(data)
    whole.pop("error", None)
    choices = records_in(whole.get("choices"))
    if len(choices) == 1:
        choices[0]["index"] = 0
    return json.dumps(whole).encode()


def _stream_format(data: bytes, *, lines: bool) -> ResponseFormat | None:
    """The format of server-sent events, or of `lines` of JSON, by the first object that some API recognises."""
    for record in _readable_records(data, lines=lines):
        api = api_of_response(record)
        if api is None or api.streams_lines != lines:
            continue
        if lines and not api.is_envelope(record):  # any file of JSON lines may have such fields
            continue
        return ResponseFormat(api, streamed=True, is_certain=True, is_lone_chunk=_is_one_object(data, lines=lines))
    return None


def _is_one_object(data: bytes, *, lines: bool) -> bool:
    """Whether a stream holds one object and nothing else, not even an error or the mark of its end."""
    try:
        records = wire.records([(data, 0.0)], Secret(key=""), lines=lines)
        return len(list(islice(records, 2))) == 1
    except EngineError:
        return False


def _readable_records(data: bytes, *, lines: bool) -> Iterator[Record]:
    """The objects of a stream, up to the first that is an error or cannot be read."""
    with suppress(EngineError):
        for record, _ in wire.records([(data, 0.0)], Secret(key=""), lines=lines):
            if record:
                yield record
