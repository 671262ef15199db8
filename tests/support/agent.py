"""A scripted server that calls tools and reasons as a capable model would, with the faults that servers have had."""

import json

from support.server import DONE, chunk, event, scripted

ARGUMENTS = '{"city": "Paris"}'
TOOLS = json.dumps([{"name": "get_weather", "parameters": {"properties": {"city": {"type": "string"}}}}])
UNPARSED_CALL = f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
ARGUMENT_CHARACTERS_PER_CHUNK = 5


def _json_message(fault):
    field = "reasoning_content" if fault == "reasons in JSON" else "content"
    return {field: '{"mood": "calm"}'}


def _call_message(body, fault, is_forced):
    """The message with which the server calls a tool."""
    if fault == "leaks" or (fault == "leaks in a stream" and body["stream"]):
        return {"content": UNPARSED_CALL}
    if fault == "swallows":
        return {"content": ""}
    strays = fault == "strays" or (fault == "strays when hot" and body["temperature"] > 1)
    name = "forecast" if strays and not is_forced else "get_weather"
    arguments = json.dumps(ARGUMENTS) if fault == "encodes twice" else ARGUMENTS
    return {"tool_calls": [{"id": "c1", "function": {"name": name, "arguments": arguments}}]}


def _reasoned_message(body, fault):
    if fault == "reasons aloud" or (fault == "reasons aloud when whole" and not body["stream"]):
        return {"content": "A sum.</think>12"}
    return {"reasoning_content": "A sum.", "content": "12"}


def _message(body, fault):
    """The assistant's message in reply to a request: JSON, a call, a reasoned answer or a greeting."""
    if "response_format" in body and fault != "ignores the schema":
        return _json_message(fault)

    question = body["messages"][-1]["content"]
    if "tools" in body and fault != "ignores tools":
        is_forced = body.get("tool_choice") == "required" and fault != "ignores required"
        if is_forced or ("weather" in question and fault != "weak"):
            return _call_message(body, fault, is_forced)

    wants_reasoning = body.get("chat_template_kwargs", {}).get("enable_thinking")
    if wants_reasoning or (fault == "always reasons" and "7" in question):
        return _reasoned_message(body, fault)
    return {"content": "Hello."}


def _usage(body, fault):
    """Counts a token for each word of the request that the model gets to see."""
    messages = body["messages"]
    if fault == "drops results":
        messages = [message for message in messages if message["role"] != "tool"]
    tools = None if fault == "ignores tools" else body.get("tools")
    words = json.dumps([messages, tools]).split()
    return {"prompt_tokens": len(words), "completion_tokens": 20}


def _call_chunks(call):
    """Streams a call: first its id and name, then its arguments a few characters at a time."""
    arguments = call["function"]["arguments"]
    deltas = [call | {"function": {"name": call["function"]["name"]}}]
    for start in range(0, len(arguments), ARGUMENT_CHARACTERS_PER_CHUNK):
        deltas.append({"function": {"arguments": arguments[start : start + ARGUMENT_CHARACTERS_PER_CHUNK]}})
    return [chunk(tool_calls=[delta | {"index": 0}]) for delta in deltas]


def agent(fault=None):
    """Runs the server for the length of a `with` block. `fault` is one of the phrases that this file tests for."""

    def reply(body):
        message = _message(body, fault)
        finish = "tool_calls" if "tool_calls" in message and fault != "says stop" else "stop"
        usage = _usage(body, fault)
        if not body["stream"]:
            return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}

        chunks = [chunk(**{field: text}) for field, text in message.items() if field != "tool_calls"]
        for call in message.get("tool_calls", ()):
            chunks += _call_chunks(call)
        return [*chunks, chunk(finish=finish), event({"choices": [], "usage": usage}), DONE]

    return scripted(reply)
