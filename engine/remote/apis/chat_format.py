"""Pieces of OpenAI's chat format, into which the other APIs translate their requests and responses."""

from typing import Any

from tokenglass.engine.remote.apis.api import Record


def tool_call(call_id: Any, name: Any, arguments: Any) -> Record:
    """An entry of an assistant message's `tool_calls`."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def tool_message(call_id: Any, text: str) -> Record:
    """The message that holds the result of a call."""
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def chunk(*, finish_reason: Any = None, logprobs: Any = None, **delta: Any) -> Record:
    """A chunk with one choice, whose delta has the other keyword arguments as its fields."""
    choice = {"delta": delta, "finish_reason": finish_reason, "logprobs": {"content": logprobs}}
    return {"choices": [choice]}


def call_chunk(index: Any, call_id: Any = "", name: Any = "", arguments: Any = "") -> Record:
    """A chunk with a piece of the tool call at `index`."""
    return chunk(tool_calls=[{"index": index, **tool_call(call_id, name, arguments)}])


def usage(prompt_tokens: Any, completion_tokens: Any, cached_tokens: Any = None) -> Record:
    """The field to merge into a chunk for its counts of tokens. The prompt's count includes the cached ones."""
    counts = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    return {"usage": counts}
