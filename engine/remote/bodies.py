"""What another client's request asks for, in any of the APIs. What cannot be read is left, and fails nothing."""

import json
import shlex
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import named
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote.apis import COMPLETIONS, EMBEDDINGS, Api, Record, api_at, listed
from tokenglass.engine.request import PROMPT_LIMIT, ROLES, Message, Request
from tokenglass.engine.text.codec import from_openai
from tokenglass.engine.text.lenient import readable
from tokenglass.engine.text.literals import member
from tokenglass.engine.text.requests import asked_for

SAMPLERS = {name: name for name in named("Sampling") if name not in ("stop_loops", "logit_bias")}
SAMPLERS |= dict.fromkeys(("max_completion_tokens", "max_output_tokens", "num_predict", "n_predict"), "max_tokens")
SAMPLERS |= {"typical_p": "typical", "repetition_penalty": "repeat_penalty", "stop_sequences": "stop"}
_IDENTITY = ("user", "user_id", "metadata", "client_metadata", "safety_identifier", "prompt_cache_key", "session_id")
_IMAGES = ("image_url", "input_image", "image")


def api_of(exchange: Exchange) -> Api:
    if not (api := api_at(exchange.path)):
        raise InputError(f"the trace's request went to {exchange.path!r:.80}, which is no API that Tokenglass knows")
    return api


def options(api: Api, body: Record) -> Record:
    """Where the sampling settings are."""
    return (body["options"] if isinstance(body.get("options"), dict) else {}) if api.ollama else body


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(each.get("text", f"[{each.get('type')}]")) for each in listed(content))
    return content if isinstance(content, str) else ""


def _function(id: Any, name: Any, arguments: Any) -> Record:
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def _items(turn: Record) -> Iterator[Record]:
    """One of Anthropic's messages, or an item of the Responses API, as OpenAI's chat has it."""
    kind, blocks = turn.get("type"), listed(turn.get("content"))
    if kind == "function_call":
        yield {"role": "assistant", "tool_calls": [_function(*map(turn.get, ("call_id", "name", "arguments")))]}
    elif kind == "function_call_output":
        yield {"role": "tool", "tool_call_id": turn.get("call_id"), "content": _text(turn.get("output"))}
    elif not blocks:
        yield from [turn | {"reasoning": turn.get("reasoning") or turn.get("thinking")}] * ("role" in turn)
    elif "role" in turn:
        kinds = {name: [b for b in blocks if b.get("type") == name] for name in ("tool_result", "tool_use", "thinking")}
        for block in kinds["tool_result"]:
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": _text(block.get("content"))}
        rest = [
            b if b.get("type") in _IMAGES else {"text": _text([b])} for b in blocks if str(b.get("type")) not in kinds
        ]
        calls = [_function(*map(block.get, ("id", "name", "input"))) for block in kinds["tool_use"]]
        thought = "".join(str(block.get("thinking", "")) for block in kinds["thinking"])
        if rest or calls:
            yield {"tool_calls": calls, "reasoning": thought, **turn, "content": rest}


def _message(item: Record) -> Message:
    with suppress(InputError, LookupError, TypeError, AttributeError):
        return from_openai({"content": "", **item})
    return Message(item["role"] if item["role"] in ROLES else "user", _text(item.get("content"))[: PROMPT_LIMIT // 4])


def read(exchange: Exchange, settings: Settings) -> Request:
    """`settings` gives the server's address and how to record."""
    api, body = api_of(exchange), json.loads(json.dumps(exchange.body, ensure_ascii=False).encode(errors="replace"))
    turns, system = body.get(api.turns), _text(body.get("system") or body.get("instructions"))
    texts = [each for each in (turns if isinstance(turns, list) else [turns]) if isinstance(each, str)]
    items: list[Record] = [{"role": "system", "content": system}] * bool(system)
    items += [{"role": "user", "content": text, **{k: body[k] for k in ("images",) if k in body}} for text in texts]
    items += [item for turn in listed(turns) for item in _items(turn)]

    offered = body.get("tools") or body.get("functions")  # OpenAI's older name
    body["tools"] = [tool for tool in listed(offered) if tool.get("function") or tool.get("name")]
    shape = member(body, "text", "format") or member(body, "output_config", "format") or body.get("output_format")
    values, unchecked = readable(asked_for({"response_format": shape} | body))
    values |= {
        SAMPLERS[key]: value for key, value in options(api, body).items() if key in SAMPLERS and value is not None
    }
    values |= {
        "model": body.get("model"),
        "raw": api in (COMPLETIONS, EMBEDDINGS) or bool(body.get("raw") or body.get("suffix")) or None,
    }
    values |= {"context": options(api, body).get("num_ctx"), "grammar": body.get("grammar")}
    if not isinstance(values["grammar"], str) or "::=" not in values["grammar"]:  # it would be taken for a file's name
        del values["grammar"]
    if isinstance(variables := body.get("chat_template_kwargs"), dict):
        values["chat_template_kwargs"] = variables
    if isinstance(body.get("think"), bool) or body.get("reasoning_effort") == "none":
        values["thinking"] = "on" if body.get("think") else "off"
    kept = {name: getattr(settings, name) for name in named("Model", "Recording")}
    found = Settings().taking(kept | {"model_defaults": False}, Origin.DEFAULT)
    for name, value in values.items():
        with suppress(InputError):
            found = found if value is None else found.taking({name: SPECS[name].check(value)}, Origin.REQUEST)
    return Request([*map(_message, items)], found, verbatim=exchange, unchecked=unchecked)


def _renamed(body: Record, name: str | None) -> Record:
    """With another name for each speaker that has one, or with none. A result's name is its tool's, and stays."""

    def renamed(message: Any) -> Any:
        if member(message, "role") not in ("user", "assistant", "system", "developer") or "name" not in message:
            return message
        rest = {key: value for key, value in message.items() if key != "name"}
        return rest | {"name": name} if name else rest

    messages = body.get("messages")
    return body | {"messages": [*map(renamed, messages)]} if isinstance(messages, list) else body


def without_identity(body: Record) -> Record:
    """Without the fields that say who asked."""
    return {key: value for key, value in _renamed(body, None).items() if key not in _IDENTITY}


def with_blank_identity(body: Record) -> Record:
    """With those fields, but none of their texts."""
    return _renamed(body, "x") | {key: rewritten(body[key], lambda *_: "x") for key in _IDENTITY if key in body}


def curl(root: str, exchange: Exchange, variable: str | None = None) -> str:
    """`variable` holds the key. The JSON is ASCII, so nothing in it can drive a terminal."""
    key = f' -H "Authorization: Bearer ${variable}"' if variable and variable.isidentifier() else ""
    body = shlex.quote(json.dumps(exchange.body, separators=(",", ":")))
    line = f"curl -N {shlex.quote(root + exchange.path)} -H 'Content-Type: application/json'{key}"
    return f"{line} -d {body}" if len(body) < 100_000 else f"printf %s {body} | {line} -d @-"  # Linux takes 128 KiB


def rewritten(value: Any, change: Callable[[str, str], str], key: str = "", but: Container[str] = ()) -> Any:
    """With each text as `change` gives it, from its key and itself. What is under the keys in `but` is left."""
    if isinstance(value, dict):
        return {name: each if name in but else rewritten(each, change, name, but) for name, each in value.items()}
    if isinstance(value, list):
        return [rewritten(each, change, key, but) for each in value]
    return change(key, value) if isinstance(value, str) else value
