"""A trace's lines, key by key. A field that is not listed here is neither written nor read."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast, get_args

from tokenglass.configs import SPECS, Settings
from tokenglass.configs.origins import Origin
from tokenglass.engine import Message, Request
from tokenglass.engine.events import Event
from tokenglass.engine.text.codec import restored_parts, stored_parts

_KEYS = {
    "Loaded": """name source remote fingerprint architecture quantisation size build context threads batch ubatch
        flash_attn watch kv_bytes offload memory special_tokens load_ms watch_ends enders adapters title
        context_limit""",
    "Grown": "position context kv_bytes memory",
    "Offload": "requested layers total placement note",
    "Memory": "device weights cache compute",
    "Prompt": """request seed text ids cached miss dropped prefix prefix_ids thinking history probabilities boundaries
        framing images projector projector_fingerprint exchange loaded""",
    "Exchange": "path body streamed chunks tapped",
    "Seen": "digest name size seen tiles tokens causal",
    "Projected": "image tile positions norms non_finite fingerprint encode_ms ms",
    "Framing": "pairs leads tail calling",
    "Calling": "syntax firsts nexts last string other keys tools salt",
    "Call": "index id name arguments time",
    "Batch": "request phase start tokens time kv_used readings layer_norms image",
    "Reading": "name source shape norm fingerprint matches fault",
    "Token": """id piece raw text time pending held invalid logprob entropy top drafted non_finite part forced masked
        allowed""",
    "Done": """finish_reason time text cut_character non_finite kv_used prefill_ms drafted accepted prompt_tokens
        cached_tokens completion_tokens tokens_per_second reported image_tokens unread""",
    "Failed": "message kind status",
    "Notice": "text",
    "Log": "level text",
    "Finding": "kind start end message cause advice",
    "Options": "pooling combine overlap",
    "Layout": "model window special pooling causal batch pack sequences fingerprint tokenizer",
    "Chunk": "start end tokens weight batch norm",
    "Pass": "chunks tokens ms",
}
KEYS = {name: keys.split() for name, keys in _KEYS.items()}
_EVENTS = {kind.__name__.lower(): kind for kind in get_args(Event) if kind.__name__ in KEYS}


def fields(value: object) -> dict[str, Any]:
    """Also the `default` with which JSON takes the objects inside these."""
    return {key: getattr(value, key) for key in KEYS[type(value).__name__]}


def line(value: object) -> dict[str, Any]:
    return {"type": type(value).__name__.lower(), **fields(value)}


@cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_python


def event(record: dict[str, Any]) -> Event | None:
    if not (kind := _EVENTS.get(record["type"])):
        return None
    if record["type"] == "failed":  # a trace without this key tells by its words
        record.setdefault("kind", "internal" if " failed in the worker: " in record["message"] else "crashed")
    return cast(Event, _validator(kind)({key: record[key] for key in KEYS[kind.__name__] if key in record}))


def _message(message: Message) -> dict[str, Any]:
    role, content = message.role, message.content
    return {"role": role, "content": content, **stored_parts(role, content, message.parts)}


def header(request: Request, with_messages: bool = True) -> dict[str, Any]:
    messages = [_message(message) for message in request.messages] if with_messages else None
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


def request(record: dict[str, Any], fetch: Callable[[str], bytes] = lambda _: b"") -> Request:
    given = {name: value for name, value in record["settings"].items() if name in SPECS}
    settings = Settings(**{name: spec.default for name, spec in SPECS.items()} | given)  # so no new advice applies
    if "origins" in record:
        settings.origins.update({name: str(record["origins"].get(name, Origin.DEFAULT)) for name in SPECS})
    messages = [
        Message(m["role"], restored_parts(m.get("parts", []), fetch) or "" + m["content"])
        for m in record["messages"] or ()
    ]
    unchecked = [str(sentence) for sentence in record.get("unchecked", ())]
    return Request(messages, settings, record["prefix"], record["prefix_ids"], unchecked=unchecked)


def verdict(record: dict[str, Any]) -> dict[str, Any]:
    texts = {key: str(record[key]) for key in ("verdict", "summary", "advice", "reference", "blind_to", "reproduce")}
    kept = {key: value for key, value in record.items() if key != "type"}
    return (
        kept
        | texts
        | {key: kind(record[key]) for key, kind in (("steps", list), ("evidence", dict), ("environment", dict))}
    )
