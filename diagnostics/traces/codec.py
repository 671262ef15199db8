"""A trace's lines, key by key. A field that is not listed here is neither written nor read."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, cast, get_args

from tokenglass.configs import SPECS, Settings
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.engine import Message, Request
from tokenglass.engine.events import Event
from tokenglass.engine.text.codec import restored_parts, stored_parts

# The stored fields of each class, by its name, in the order in which they are written.
_KEYS = {
    "Loaded": """name source remote fingerprint architecture quantisation size build context threads batch ubatch
        flash_attn watch kv_bytes offload memory special_tokens load_ms watch_ends enders adapters title
        context_limit threads_batch""",
    "Grown": "position context kv_bytes memory",
    "Offload": "requested layers total placement note",
    "Memory": "device weights cache compute",
    "Prompt": """request seed text ids cached miss dropped prefix prefix_ids thinking history probabilities boundaries
        framing images projector projector_fingerprint exchange loaded projector_device""",
    "Exchange": "path body streamed chunks tapped",
    "PromptImage": "digest name size seen tiles tokens causal",
    "Projected": "image tile positions norms non_finite fingerprint encode_ms ms",
    "Framing": "pairs leads tail calling",
    "CallMarkers": "syntax firsts nexts last string other keys tools salt",
    "Call": "index id name arguments time",
    "Batch": "request phase start tokens time kv_used readings layer_norms image",
    "InputReading": "name source shape norm fingerprint matches fault",
    "Token": """id piece raw text time pending held invalid logprob entropy top drafted non_finite part forced masked
        allowed""",
    "Done": """finish_reason time text cut_character non_finite kv_used prefill_ms drafted accepted prompt_tokens
        cached_tokens completion_tokens tokens_per_second reported image_tokens unread maybe_cut other_load
        load_ms decode_ms""",
    "Failed": "message kind status",
    "Notice": "text",
    "Log": "level text",
    "Finding": "kind start end message cause advice field",
    "Options": "pooling combine overlap",
    "Layout": "model window special pooling causal batch pack sequences fingerprint tokenizer",
    "Chunk": "start end tokens weight batch norm",
    "Pass": "chunks tokens ms",
}
KEYS = {name: keys.split() for name, keys in _KEYS.items()}
_EVENT_CLASSES = {cls.__name__.lower(): cls for cls in get_args(Event) if cls.__name__ in KEYS}  # by a line's type

_VERDICT_TEXTS = ("verdict", "summary", "advice", "reference", "blind_to", "reproduce")


def fields(value: object) -> dict[str, Any]:
    """An object's stored fields. This is also the `default` with which JSON takes the objects inside them."""
    return {key: getattr(value, key) for key in KEYS[type(value).__name__]}


def line(value: object) -> dict[str, Any]:
    """The line that stores an event or a finding."""
    return {"type": type(value).__name__.lower(), **fields(value)}


def event(record: dict[str, Any]) -> Event | None:
    """The event that a line stores, with its types checked. None for a line of another type."""
    event_class = _EVENT_CLASSES.get(record["type"])
    if event_class is None:
        return None
    if record["type"] == "failed":  # a trace without these keys tells by its words
        is_internal = " failed in the worker: " in record["message"]
        record.setdefault("kind", "internal" if is_internal else "crashed")
        record.setdefault("status", _status_in(record["message"]))
    stored = {key: record[key] for key in KEYS[event_class.__name__] if key in record}
    validate = _validator(event_class)
    return cast(Event, validate(stored))


def finding(record: dict[str, Any]) -> Finding:
    """The finding that a line stores, with its types checked."""
    validate = _validator(Finding)
    return cast(Finding, validate({key: record[key] for key in KEYS["Finding"] if key in record}))


def _status_in(message: str) -> int | None:
    """The HTTP status of a failure, for a trace of a release that stored it only in the message."""
    answered = re.match(r"the server answered (\d{3})\b", message)
    return int(answered[1]) if answered else None


@cache
def _validator(event_class: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(event_class).validate_python


def header(request: Request, *, with_messages: bool = True) -> dict[str, Any]:
    """What a trace's first line stores of its request."""
    messages = [_stored_message(message) for message in request.messages] if with_messages else None
    return {
        "messages": messages,
        "settings": request.settings.values(),
        "origins": request.settings.origins,
        "prefix": request.prefix,
        "prefix_ids": request.prefix_ids,
        "prompt_ids": request.prompt_ids,
        "conversation": request.conversation,
        "unchecked": request.unchecked,
    }


def _stored_message(message: Message) -> dict[str, Any]:
    content = message.content
    return {"role": message.role, "content": content, **stored_parts(message.role, content, message.parts)}


def request(record: dict[str, Any], fetch_image: Callable[[str], bytes]) -> Request:
    """The request in a trace's first line. `fetch_image` gives the bytes of an image by its digest."""
    settings = _restored_settings(record)
    messages = [_restored_message(message, fetch_image) for message in record["messages"] or ()]
    unchecked = [str(sentence) for sentence in record.get("unchecked", ())]
    return Request(messages, settings, record["prefix"], record["prefix_ids"], unchecked=unchecked)


def _restored_settings(record: dict[str, Any]) -> Settings:
    """The settings in a first line. Each one is given a value, so that no new advice of the model's applies."""
    defaults = {name: spec.default for name, spec in SPECS.items()}
    stored = {name: value for name, value in record["settings"].items() if name in SPECS}
    settings = Settings(**(defaults | stored))
    if "origins" in record:
        settings.origins.update({name: str(record["origins"].get(name, Origin.DEFAULT)) for name in SPECS})
    return settings


def _restored_message(record: dict[str, Any], fetch_image: Callable[[str], bytes]) -> Message:
    parts = restored_parts(record.get("parts", []), fetch_image)
    if parts:
        return Message(record["role"], parts)
    if not isinstance(record["content"], str):
        raise TypeError("a message's content is not text")
    return Message(record["role"], record["content"])


def verdict(record: dict[str, Any]) -> dict[str, Any]:
    """The verdict that a line stores. The keys that reports rely on are given their types, or else this raises."""
    restored = {key: value for key, value in record.items() if key != "type"}
    for key in _VERDICT_TEXTS:
        restored[key] = str(record[key])
    restored["steps"] = list(record["steps"])
    restored["evidence"] = dict(record["evidence"])
    restored["environment"] = dict(record["environment"])
    if "reasons" in record:  # a verdict from an earlier release has none of these
        for key in ("symptom", "ruled_out", "not_tested", "flaws"):
            restored[key] = [str(text) for text in record[key]]
        causes = restored["ruled_out"] + restored["not_tested"]
        restored["reasons"] = {name: str(record["reasons"][name]) for name in causes}
    return restored
