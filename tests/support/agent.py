"""A scripted server that calls tools and reasons as a capable model would, with the faults that servers have had."""

import json

from support.server import DONE, chunk, event, scripted

ARGUMENTS = '{"city": "Paris"}'
TOOLS = json.dumps([{"name": "get_weather", "parameters": {"properties": {"city": {"type": "string"}}}}])
RAW = f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>'


def _message(body, fault):
    question, switch = body["messages"][-1]["content"], body.get("chat_template_kwargs", {}).get("enable_thinking")
    if "response_format" in body and fault != "ignores the schema":
        return {"reasoning_content" if fault == "reasons in JSON" else "content": '{"mood": "calm"}'}
    forced = body.get("tool_choice") == "required" and fault != "ignores required"
    if "tools" in body and fault != "ignores tools" and (forced or ("weather" in question and fault != "weak")):
        if fault == "leaks" or (fault == "leaks in a stream" and body["stream"]):
            return {"content": RAW}
        strays = fault == "strays" or (fault == "strays when hot" and body["temperature"] > 1)
        arguments = json.dumps(ARGUMENTS) if fault == "encodes twice" else ARGUMENTS
        call = {
            "id": "c1",
            "function": {"name": "forecast" if strays and not forced else "get_weather", "arguments": arguments},
        }
        return {"content": ""} if fault == "swallows" else {"tool_calls": [call]}
    if switch or (fault == "always reasons" and "7" in question):
        inline = fault == "reasons aloud" or (fault == "reasons aloud when whole" and not body["stream"])
        return {"content": "A sum.</think>12"} if inline else {"reasoning_content": "A sum.", "content": "12"}
    return {"content": "Hello."}


def agent(fault=None):
    def reply(body):
        message = _message(body, fault)
        finish = "tool_calls" if "tool_calls" in message and fault != "says stop" else "stop"
        shown = [each for each in body["messages"] if each["role"] != "tool" or fault != "drops results"]
        words = len(json.dumps([shown, None if fault == "ignores tools" else body.get("tools")]).split())
        usage = {"usage": {"prompt_tokens": words, "completion_tokens": 20}}
        if not body["stream"]:
            return {"choices": [{"message": message, "finish_reason": finish}], **usage}
        chunks = [chunk(**{key: value}) for key, value in message.items() if key != "tool_calls"]
        for call in message.get("tool_calls", ()):
            text = call["function"]["arguments"]
            pieces = [call | {"function": {"name": call["function"]["name"]}}]
            pieces += [{"function": {"arguments": text[at : at + 5]}} for at in range(0, len(text), 5)]
            chunks += [chunk(tool_calls=[piece | {"index": 0}]) for piece in pieces]
        return [*chunks, chunk(finish=finish), event({"choices": [], **usage}), DONE]

    return scripted(reply)
