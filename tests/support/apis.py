"""A sound response in each API, as objects that a test can damage before they go on the wire."""

import json
from dataclasses import dataclass

from support.server import DONE, event

TEXT = "The tide comes in twice a day."
CALLS = [("read", {"path": "notes.md"}), ("read", {"path": "todo.md"})]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
QUESTION = [{"role": "user", "content": "Tell me."}]
REPLY_TOKENS = 9


@dataclass
class Reply:
    path: str
    request: dict  # one that it answers
    records: list  # a record may be replaced by bytes, which go on the wire as they are
    framing: str  # data, events, lines or whole

    def wire(self):
        """The writes of the response."""
        writes = [record if isinstance(record, bytes) else self._framed(record) for record in self.records]
        return [*writes, DONE] if self.framing == "data" else writes

    def _framed(self, record):
        if self.framing == "events":
            return f"event: {record['type']}\n".encode() + event(record)
        if self.framing == "data":
            return event(record)
        return json.dumps(record).encode() + b"\n"

    def first(self, kind):
        """The first event of this type."""
        return next(record for record in self.records if record["type"].endswith(kind))


def _words(text):
    return [word if number == 0 else f" {word}" for number, word in enumerate(text.split(" ")) if text]


def _halves(arguments):
    text = json.dumps(arguments)
    return text[:5], text[5:]


def _openai_usage(prompt_tokens, cached_tokens):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": REPLY_TOKENS}
    usage["total_tokens"] = prompt_tokens + REPLY_TOKENS
    return usage if cached_tokens is None else usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}


def chat(text=TEXT, calls=(), *, stream=True, prompt_tokens=20, cached_tokens=None):
    request = {"model": "m", "messages": QUESTION, "stream": stream}
    if calls:
        request["tools"] = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
    head = {"id": "chatcmpl-1", "created": 1, "model": "m"}
    usage = _openai_usage(prompt_tokens, cached_tokens)
    reason = "tool_calls" if calls else "stop"
    opened = [{"id": f"call_{number}", "type": "function"} for number in range(len(calls))]
    if not stream:
        message = {"role": "assistant", "content": text}
        if calls:
            functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
            message["tool_calls"] = [
                call | {"function": function} for call, function in zip(opened, functions, strict=True)
            ]
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        whole = head | {"object": "chat.completion", "choices": choices, "usage": usage}
        return Reply("/v1/chat/completions", request, [whole], "whole")

    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in _words(text))]
    for index, (name, arguments) in enumerate(calls):
        start, end = _halves(arguments)
        deltas.append(
            {"tool_calls": [opened[index] | {"index": index, "function": {"name": name, "arguments": start}}]}
        )
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": end}}]})
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": reason})
    head["object"] = "chat.completion.chunk"
    records = [*(head | {"choices": [choice]} for choice in choices), head | {"choices": [], "usage": usage}]
    return Reply("/v1/chat/completions", request | {"stream_options": {"include_usage": True}}, records, "data")


def completions(text=TEXT, *, stream=True, prompt_tokens=20):
    request = {"model": "m", "prompt": "Tell me.", "stream": stream}
    head = {"id": "cmpl-1", "created": 1, "model": "m", "object": "text_completion"}
    pieces = _words(text) if stream else [text]
    records = [head | {"choices": [{"index": 0, "text": piece, "finish_reason": None}]} for piece in pieces]
    records[-1]["choices"][0]["finish_reason"] = "stop"
    records[-1]["usage"] = _openai_usage(prompt_tokens, None)
    return Reply("/v1/completions", request, records, "data" if stream else "whole")


def _message_events(index, text):
    item = {"type": "message", "id": "msg_1", "role": "assistant"}
    place = {"output_index": index, "item_id": "msg_1", "content_index": 0}
    part = {"type": "output_text", "annotations": []}
    return [
        {"type": "output_item.added", "output_index": index, "item": item | {"content": []}},
        {"type": "content_part.added", **place, "part": part | {"text": ""}},
        *({"type": "output_text.delta", **place, "delta": word} for word in _words(text)),
        {"type": "output_text.done", **place, "text": text},
        {"type": "output_item.done", "output_index": index, "item": item | {"content": [part | {"text": text}]}},
    ]


def _call_events(index, name, arguments):
    item = {"type": "function_call", "id": f"fc_{index}", "call_id": f"call_{index}", "name": name}
    place = {"output_index": index, "item_id": item["id"]}
    return [
        {"type": "output_item.added", "output_index": index, "item": item | {"arguments": ""}},
        *({"type": "function_call_arguments.delta", **place, "delta": half} for half in _halves(arguments)),
        {"type": "output_item.done", "output_index": index, "item": item | {"arguments": json.dumps(arguments)}},
    ]


def responses(text=TEXT, calls=(), *, stream=True, prompt_tokens=20, cached_tokens=0):
    request = {"model": "m", "input": QUESTION, "stream": stream}
    if calls:
        request["tools"] = [{"type": "function", "name": "read", "parameters": PARAMETERS}]
    events = _message_events(0, text) if text else []
    for index, (name, arguments) in enumerate(calls, 1 if text else 0):
        events += _call_events(index, name, arguments)
    output = [json.loads(json.dumps(done["item"])) for done in events if done["type"] == "output_item.done"]
    usage = {"input_tokens": prompt_tokens, "output_tokens": REPLY_TOKENS, "total_tokens": prompt_tokens + REPLY_TOKENS}
    usage["input_tokens_details"] = {"cached_tokens": cached_tokens}
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m"}
    whole = head | {"status": "completed", "output": output, "usage": usage}
    if not stream:
        return Reply("/v1/responses", request, [whole], "whole")
    created = {"type": "created", "response": head | {"status": "in_progress", "output": []}}
    events = [created, *events, {"type": "completed", "response": whole}]
    records = [each | {"type": f"response.{each['type']}", "sequence_number": n} for n, each in enumerate(events)]
    return Reply("/v1/responses", request, records, "events")


def messages(text=TEXT, calls=(), *, stream=True, prompt_tokens=20, cached_tokens=0):
    request = {"model": "m", "messages": QUESTION, "max_tokens": 200, "stream": stream}
    if calls:
        request["tools"] = [{"name": "read", "input_schema": PARAMETERS}]
    blocks = [{"type": "text", "text": text}] if text else []
    blocks += [
        {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}
        for number, (name, arguments) in enumerate(calls)
    ]
    usage = {"input_tokens": prompt_tokens - cached_tokens, "cache_read_input_tokens": cached_tokens}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    reason = "tool_use" if calls else "end_turn"
    if not stream:
        whole = head | {"content": blocks, "stop_reason": reason, "usage": usage | {"output_tokens": REPLY_TOKENS}}
        return Reply("/v1/messages", request, [whole], "whole")

    records = [{"type": "message_start", "message": head | {"content": [], "usage": usage | {"output_tokens": 0}}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": word} for word in _words(text)]
        else:
            empty = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(block["input"])]
        records.append({"type": "content_block_start", "index": index, "content_block": empty})
        records += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        records.append({"type": "content_block_stop", "index": index})
    records.append(
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": REPLY_TOKENS}}
    )
    return Reply("/v1/messages", request, [*records, {"type": "message_stop"}], "events")


def ollama_chat(text=TEXT, calls=(), *, stream=True, prompt_tokens=20, cached_tokens=None):
    request = {"model": "m", "messages": QUESTION, "stream": stream}
    pieces = [{"content": word} for word in _words(text)] if stream else []
    last = {"content": "" if stream else text}
    if calls:
        request["tools"] = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
        last["tool_calls"] = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    records = [{"model": "m", "message": {"role": "assistant", **piece}, "done": False} for piece in [*pieces, last]]
    records[-1] |= {"done": True, "done_reason": "stop", "prompt_eval_count": prompt_tokens, "eval_count": REPLY_TOKENS}
    if cached_tokens is not None:
        records[-1]["prompt_eval_cached_count"] = cached_tokens
    return Reply("/api/chat", request, records, "lines")


def embeddings(vectors, texts):
    rows = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    whole = {"object": "list", "model": "m", "data": rows, "usage": {"prompt_tokens": 9, "total_tokens": 9}}
    return Reply("/v1/embeddings", {"model": "m", "input": texts}, [whole], "whole")
