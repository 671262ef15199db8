"""The chunks of a response, read strictly: server-sent events, lines of JSON, or one plain body."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

Framing = Literal["events", "lines", "whole"]

END_MARK = "[DONE]"
_NEWLINE = re.compile(rb"\r\n|\r|\n")
_EVENT_STREAM_STARTS = (b"data:", b"event:", b":", b"id:", b"retry:")


@dataclass
class Frame:
    """One chunk."""

    number: int  # from 1; 0 for a response that came whole
    text: str
    event: str = ""  # the name of a server-sent event
    record: dict[str, Any] = field(default_factory=dict)  # empty if it is no JSON object
    flaw: str | None = None  # why a client cannot read it, as the rest of a sentence
    is_joined: bool = False  # no blank line parts it from the chunk before, so to a client the two are one

    @property
    def is_end_mark(self) -> bool:
        return self.text == END_MARK


def framing_of(body: bytes, *, may_be_lines: bool) -> Framing:
    if body.removeprefix(codecs.BOM_UTF8).lstrip().startswith(_EVENT_STREAM_STARTS):
        return "events"
    return "lines" if may_be_lines else "whole"


def frames_in(body: bytes, framing: Framing) -> list[Frame]:
    body = body.removeprefix(codecs.BOM_UTF8)
    if framing == "whole":
        return [_frame(0, body.strip())]
    if framing == "lines":
        lines = [line for line in _NEWLINE.split(body) if line.strip()]
        return [_frame(number, line) for number, line in enumerate(lines, 1)]
    frames: list[Frame] = []
    for event, data_lines in _events(body):
        frames += _frames_of_event(len(frames) + 1, event, data_lines)
    return frames


def _events(body: bytes) -> Iterator[tuple[str, list[bytes]]]:
    """The name and the data lines of each event that has data."""
    event = ""
    data_lines: list[bytes] = []
    for line in [*_NEWLINE.split(body), b""]:
        name, _, value = line.partition(b":")
        if name == b"event":
            event = value.strip().decode(errors="replace")
        elif name == b"data" and value.strip():
            data_lines.append(value.strip())
        elif not line:
            if data_lines and event != "ping":
                yield event, data_lines
            event = ""
            data_lines = []


def _frames_of_event(number: int, event: str, data_lines: list[bytes]) -> list[Frame]:
    """An event is one frame, unless each of its lines is a whole chunk."""
    frame = _frame(number, b"\n".join(data_lines), event)
    if not frame.flaw or len(data_lines) == 1:
        return [frame]
    apart = [_frame(number + offset, line) for offset, line in enumerate(data_lines)]
    if apart[0].flaw:
        return [frame]
    for part in apart:
        part.event = str(part.record.get("type", ""))  # the names were lost with the blank lines
        part.is_joined = part is not apart[0]
    return apart


def _frame(number: int, data: bytes, event: str = "") -> Frame:
    frame = Frame(number, data.decode(errors="backslashreplace"), event)
    if frame.is_end_mark:
        return frame
    try:
        value = json.loads(data.decode())
    except UnicodeDecodeError:
        frame.flaw = "is not valid UTF-8"
    except (ValueError, RecursionError):
        frame.flaw = "is not valid JSON"
    else:
        if isinstance(value, dict):
            frame.record = value
        else:
            frame.flaw = "is not a JSON object"
    return frame
