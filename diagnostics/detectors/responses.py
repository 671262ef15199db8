"""A server's saved JSON response, and the request that it answers. As raw text it would pass for a quotation."""

import json
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.reply.structure import Schemas, judge, merged
from tokenglass.diagnostics.detectors.reply.truncation import truncated
from tokenglass.diagnostics.detectors.scanner import scan_stream
from tokenglass.engine import Message, Request
from tokenglass.engine.remote.checkable import checkable
from tokenglass.engine.remote.schemas import MessageDelta
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import member
from tokenglass.engine.text.parser import Reasoning, Text, spell
from tokenglass.engine.text.requests import asked_for, read_json

_PLACES = (  # OpenAI's chat and completions, Ollama's chat and generate, llama-server's own
    ("choices", 0, "message", "content"),
    ("choices", 0, "text"),
    ("message", "content"),
    ("response",),
    ("content",),
)


def _at(value: Any, *place: str | int) -> Any:
    with suppress(LookupError, TypeError):
        return reduce(getitem, place, value)
    return None


def _message(response: Any) -> Any:
    return _at(response, "choices", 0, "message") or member(response, "message")


def saved_reply(text: str) -> str | None:
    try:
        response = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if (found := next((r for place in _PLACES if isinstance(r := _at(response, *place), str)), None)) is not None:
        return found
    if member(message := _message(response), "role") != "assistant":
        return None
    delta = MessageDelta.model_validate(message)
    return delta.content or delta.refusal


def is_envelope(text: str) -> bool:
    """Whether a `saved_reply` is in a server's own fields. An answer that follows a schema may have a `content` too."""
    return bool({"choices", "done", "done_reason", "stop_type", "timings"} & json.loads(text).keys())


def scan_response(text: str, request: Request | None, schemas: Schemas | None = None) -> list[Finding]:
    """Its content is what a client shows, so reasoning counts as a leak even at the start."""
    response, reply = json.loads(text), saved_reply(text) or ""
    message = given if isinstance(given := _message(response), dict) else {}
    finish = _at(response, "choices", 0, "finish_reason") or response.get("done_reason") or response.get("stop_type")
    older = [{"function": message["function_call"]}] if message.get("function_call") else []
    delta, cut = (
        MessageDelta.model_validate({"tool_calls": older} | {k: v for k, v in message.items() if v}),
        finish in ("length", "limit"),
    )
    calls = [ToolCall(each.name, each.arguments_text, each.id, closed=not cut) for each in delta.tool_calls]
    thought = delta.reasoning_content or delta.reasoning or message.get("thinking")
    before = [Reasoning(thought)] if thought and isinstance(thought, str) else []
    asked = None if delta.refusal else request
    found = judge(
        [*before, Text(reply), *calls], asked, not cut if finish else None, len(spell(before)), finish, schemas
    )
    if cut and not reply.strip() and not calls:
        cause, advice = "The token limit was reached before the answer began.", "Raise it, or bound the reasoning."
        found.append(Finding("empty_reply", 0, 0, "The reply has no content.", cause, advice))
    read = member(response, "usage", "prompt_tokens") or response.get("prompt_eval_count")
    found += truncated(request.messages, read, None) if request and isinstance(read, int) else []
    return merged(scan_stream(reply), found)


def read_request(path: Path) -> Request:
    """What the detectors use of a request. Its messages may hold anything, so only their text is taken."""
    body = read_json(path, "the body of a request")
    if not isinstance(body, dict) or not body.keys() & {"messages", "prompt", "tools", "response_format", "format"}:
        raise InputError(f"{path} must hold the body of a request: an object with messages, tools or a response_format")
    if isinstance(body.get("tools"), list):  # a server's built-in tools have no name
        body["tools"] = [each for each in body["tools"] if member(each, "function") or member(each, "name")]
    values, unchecked = checkable(asked_for(body))
    try:
        settings = Settings(**values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    items = body["messages"] if isinstance(body.get("messages"), list) else [{"content": body.get("prompt")}]
    texts = []
    for content in (member(item, "content") for item in items if member(item, "role") != "assistant"):
        texts += [member(part, "text") for part in content] if isinstance(content, list) else [content]
    said = (text.encode(errors="replace").decode()[-100_000:] for text in texts if isinstance(text, str))
    return Request([Message("user", text) for text in said], settings, unchecked=unchecked)
