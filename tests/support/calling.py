"""A required call from a model with random weights, which only the grammar can make valid."""

import json

from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Message, Request
from tokenglass.engine.events import Call
from tokenglass.engine.text.parser import split

LAMP_PARAMETERS = {
    "properties": {
        "colour": {"enum": ["red", "blue"]},
        "level": {"type": "integer", "minimum": 1, "maximum": 3},
        "zones": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["level"],
}
TOOLS = json.dumps([{"name": "set_lamp", "parameters": LAMP_PARAMETERS}, {"name": "stop"}])
# No grammar holds the reasoning, so there random weights may write any bytes.
FINDINGS_OF_RANDOM_BYTES = {"replacement_char", "mojibake"}


def assert_a_forced_call(engine, model):
    """Asserts that the model, when it must call `set_lamp`, writes a sound call and no answer."""
    values = {"model": model, "tools": TOOLS, "tool_choice": "set_lamp", "reasoning_budget": 3, "max_tokens": 600}
    request = Request([Message("user", "Hi")], engine.settings.changed(values))
    reply = Recording(request=request)
    events = list(engine.generate(request))
    for event in events:
        reply.add(event)

    kinds = {finding.kind for finding in reply.findings} - FINDINGS_OF_RANDOM_BYTES
    assert reply.finish_reason == "tool_calls", (model, reply.text)
    assert split(reply.parts).answer == "", (model, reply.text)
    assert kinds == set(), (model, reply.text)
    streamed_calls = [(event.id, event.name, event.arguments) for event in events if isinstance(event, Call)]
    assert streamed_calls == [(call.id, "set_lamp", call.arguments) for call in reply.calls]
