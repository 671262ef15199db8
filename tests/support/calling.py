"""A required call from a model with random weights, which only the grammar can make valid."""

import json

from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Message, Request
from tokenglass.engine.events import Call
from tokenglass.engine.text.parser import split

SET = {"colour": {"enum": ["red", "blue"]}, "level": {"type": "integer", "minimum": 1, "maximum": 3}}
SET |= {"zones": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}
TOOLS = json.dumps([{"name": "set_lamp", "parameters": {"properties": SET, "required": ["level"]}}, {"name": "stop"}])


def assert_a_forced_call(engine, model):
    values = {"model": model, "tools": TOOLS, "tool_choice": "set_lamp", "reasoning_budget": 3, "max_tokens": 600}
    reply = Recording(request=Request([Message("user", "Hi")], engine.settings.changed(values)))
    for event in (events := list(engine.generate(reply.request))):
        reply.add(event)
    kinds = {finding.kind for finding in reply.findings} - {"replacement_char", "mojibake"}  # of its reasoning
    assert (reply.finish_reason, split(reply.parts).answer, kinds) == ("tool_calls", "", set()), (model, reply.text)
    sent = [(each.id, each.name, each.arguments) for each in events if isinstance(each, Call)]
    assert sent == [(each.id, "set_lamp", each.arguments) for each in reply.calls]
