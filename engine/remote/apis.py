"""The APIs that servers speak. The objects of each one's replies are turned into OpenAI's chat chunks."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenglass.engine.remote.errors import refusal, words
from tokenglass.engine.text.literals import member

Record = dict[str, Any]
_STOPS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


def listed(value: Any) -> list[Record]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _chunk(finish: Any = None, logprobs: Any = None, **delta: Any) -> Record:
    return {"choices": [{"delta": delta, "finish_reason": finish, "logprobs": {"content": logprobs}}]}


def _call(index: Any, id: Any = "", name: Any = "", arguments: Any = "") -> Record:
    return _chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


def _usage(prompt: Any, completion: Any, cached: Any = None) -> Record:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def _openai(record: Record, _: Record) -> Iterator[Record]:
    yield record


def _ollama(record: Record, state: Record) -> Iterator[Record]:
    message = record["message"] if isinstance(record.get("message"), dict) else record
    delta = {"content": message.get("content", record.get("response")), "reasoning": message.get("thinking")}
    finish = (record.get("done_reason") or "stop") if record.get("done") else None
    state["called"] = state.get("called") or message.get("tool_calls")
    finish = "tool_calls" if finish == "stop" and state["called"] else finish  # it has no word of its own for that
    counts = _usage(record.get("prompt_eval_count"), record.get("eval_count"))
    yield _chunk(finish, record.get("logprobs"), tool_calls=message.get("tool_calls"), **delta) | counts


def _anthropic(record: Record, state: Record) -> Iterator[Record]:
    blocks = enumerate(listed(record.get("content")))
    pieces = [(record.get("index"), each) for each in listed([record.get("content_block"), record.get("delta")])]
    for index, block in (*blocks, *pieces):
        if block.get("type") == "tool_use":  # a streamed one opens with an empty input
            yield _call(index, block.get("id"), block.get("name"), block.get("input") or "")
            state["calls"] = [*state.get("calls", ()), index]
        elif block.get("type") == "input_json_delta" and index in state.get("calls", ()):
            yield _call(index, arguments=block.get("partial_json"))
        else:
            yield _chunk(content=block.get("text"), reasoning=block.get("thinking"))
    for usage in listed([member(record, "message", "usage"), record.get("usage")]):
        state |= {key: count for key, count in usage.items() if key.endswith("_tokens") and isinstance(count, int)}
    if reason := record.get("stop_reason") or member(record, "delta", "stop_reason"):
        prompt = sum(
            count for key, count in state.items() if key.endswith("input_tokens")
        )  # it counts cached ones apart
        counts = _usage(prompt, state.get("output_tokens"), state.get("cache_read_input_tokens"))
        yield _chunk(_STOPS.get(str(reason), reason)) | counts


def _item(index: Any, item: Record, state: Record) -> Record:
    """A call of a built-in or free-form tool has no schema to check, so it is only named."""
    if (kind := str(item.get("type"))) == "function_call":
        state["called"] = True
        return _call(index, *map(item.get, ("call_id", "name", "arguments")))
    text = f"[{kind}]" if kind.endswith("_call") else item.get("content") or item.get("summary")
    return _chunk(**{"reasoning" if kind == "reasoning" else "content": text})


def _responses(record: Record, state: Record) -> Iterator[Record]:
    kind, index = str(record.get("type", "")).removeprefix("response."), record.get("output_index")
    if kind in ("output_text.delta", "refusal.delta", "reasoning_text.delta", "reasoning_summary_text.delta"):
        state["streamed"] = True
        yield _chunk(**{"reasoning" if kind.startswith("reasoning") else "content": record.get("delta")})
    elif kind == "output_item.done" and str(member(record, "item", "type")).endswith("_call"):
        state["streamed"] = True
        yield _item(index, record["item"], state)
    whole = record.get("response") if kind in ("completed", "incomplete", "failed") else None if kind else record
    if not isinstance(whole, dict):
        return
    if whole.get("error"):
        raise refusal(200, words(whole))
    for index, item in enumerate(() if state.get("streamed") else listed(whole.get("output"))):
        yield _item(index, item, state)
    counts = (member(whole, "usage", *key.split()) for key in ("input_tokens", "output_tokens", _CACHED))
    full = (member(whole, "usage", "output_tokens") or -1) == whole.get(
        "max_output_tokens"
    )  # Ollama calls that complete
    finish = (
        "length" if whole.get("status") == "incomplete" or full else "tool_calls" if state.get("called") else "stop"
    )
    yield _chunk(finish) | _usage(*counts)


def _embeddings(record: Record, _: Record) -> Iterator[Record]:
    yield _chunk("stop") | {"usage": record.get("usage")}


@dataclass(frozen=True)
class Api:
    name: str
    path: str  # a pattern for its end
    chunks: Callable[[Record, Record], Iterator[Record]]  # given each object, and a table that lasts for the reply
    turns: str  # the key of a request's conversation or text
    limit: str = "max_tokens"

    @property
    def ollama(self) -> bool:
        """Its stream is lines of JSON, and is the default. Its settings go under `options`."""
        return self.chunks is _ollama


_CACHED = "input_tokens_details cached_tokens"
CHAT = Api("chat", "/chat/completions", _openai, "messages")
COMPLETIONS = Api("completions", r"/v\d\w*/completions", _openai, "prompt")
EMBEDDINGS = Api("embeddings", r"/v\d\w*/embeddings", _embeddings, "input")
APIS = (
    *(CHAT, COMPLETIONS, EMBEDDINGS),
    Api("responses", "/responses", _responses, "input", "max_output_tokens"),
    Api("messages", "/v1/messages", _anthropic, "messages"),
    Api("ollama chat", "/api/chat", _ollama, "messages", "num_predict"),
    Api("ollama generate", "/api/generate", _ollama, "prompt", "num_predict"),
)


def api_at(path: str) -> Api | None:
    return next((api for api in APIS if re.fullmatch(rf"(/[\w-][\w.-]*)*{api.path}/?", path, re.ASCII)), None)
