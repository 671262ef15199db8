"""What must hold for any bytes that the stream reader or the call parser is given. scripts/fuzz.py drives these."""

import json
from functools import reduce

from support import apis
from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.saved_exchange import read_response, scan_response
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.recorder import record_capture
from tokenglass.diagnostics.tap.under_way import UnderWay
from tokenglass.engine import Request
from tokenglass.engine.events import Done, Prompt, Token
from tokenglass.engine.markers import CallMarkers, Framing
from tokenglass.engine.text.parser import parse, spell

UNRECORDED = Settings(url="http://127.0.0.1:1", trace=False)
TOOLS = json.dumps([{"type": "function", "function": {"name": "read", "parameters": apis.PARAMETERS}}])
TAGS = ("<parameter={key}>\n", "\n</parameter>\n")
# One format of each syntax, with a call in it.
CALL_FORMATS = [
    (
        CallMarkers("object", ("<tool_call>\n",), ("\n</tool_call>\n<tool_call>\n",), "\n</tool_call>", tools=TOOLS),
        '<tool_call>\n{"name": "read", "arguments": {"path": "a", "n": [1, 2.5e3, null]}}\n</tool_call>',
    ),
    (
        CallMarkers("json", ("[TOOL_CALLS]{name}[ARGS]",), ("[TOOL_CALLS]{name}[ARGS]",), tools=TOOLS),
        '[TOOL_CALLS]read[ARGS]{"path": "\\u00e9\\n"}[TOOL_CALLS]read[ARGS]{}',
    ),
    (
        CallMarkers("python", ("<|start|>[{name}",), (", {name}",), "]<|end|>", tools=TOOLS),
        "<|start|>[read(path='a', deep=True, n=[1, {'a': None}]), read()]<|end|>",
    ),
    (
        CallMarkers("gemma", ("<|tool_call>call:{name}",), last="<tool_call|>", tools=TOOLS),
        '<|tool_call>call:read{path:<|"|>a<|"|>,n:[1,2]}<tool_call|>',
    ),
    (
        CallMarkers("tags", ("<function={name}>\n",), last="</function>", string=TAGS, other=TAGS, tools=TOOLS),
        "<function=read>\n<parameter=path>\na\n</parameter>\n<parameter=n>\n[1]\n</parameter>\n</function>",
    ),
]


def exchange_bytes(reply):
    """An exchange as `read_exchange` takes it: its path and its request, each on a line, and then its response."""
    return b"\n".join([reply.path.encode(), json.dumps(reply.request).encode(), b"".join(reply.wire())])


def read_exchange(data):
    """No exchange may raise, and how the network cuts it must make no difference."""
    path, request, response = [*data.split(b"\n", 2), b"", b""][:3]
    summaries = []
    for step in (len(response) + 1, 7):
        capture = Capture(path.decode("latin-1"), [], [], limit=1 << 20, status=200)
        capture.add_request_bytes(request)
        for start in range(0, len(response), step):
            capture.add_response_bytes(response[start : start + step])
        try:
            summary = record_capture(capture, UNRECORDED)
        except InputError:
            return
        if summary is None:
            return
        UnderWay(capture).text().encode()
        json.dumps(summary.as_json(), ensure_ascii=False, allow_nan=False).encode()
        summaries.append((summary.searchable, summary.error, summary.finish_reason))
    assert summaries[0] == summaries[1]
    saved = read_response(response.decode(errors="replace"))
    if saved:
        scan_response(saved, None)


def parse_calls(data):
    """The first byte picks a format. No reply may raise or lose text, wherever its stream is cut."""
    markers, _ = CALL_FORMATS[data[0] % len(CALL_FORMATS)] if data else CALL_FORMATS[0]
    framing = Framing(calling=markers)
    text = data[1:].decode(errors="replace")
    parts = parse(text, framing=framing)
    assert spell(parts) == text
    assert reduce(lambda so_far, piece: parse(piece, so_far, framing=framing), text, ()) == parts
    recording = Recording(request=Request([], Settings(tools=TOOLS)))
    recording.add_all([Prompt(1, None, framing=framing), Token(0, None, "", text, 0.0), Done("stop", 0.0)])
    json.dumps(recording.report(), ensure_ascii=False).encode()
    for call in recording.calls:
        if call.values is not None:
            json.dumps(call.values, allow_nan=False)
