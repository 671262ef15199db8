"""Rendering a model's chat template. The template is untrusted, so it gets a sandbox and limits."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenglass.configs import MIB, InputError
from tokenglass.engine.system.watchdog import time_limit
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Reasoning, is_apart, spell, split

SIZE_LIMIT = MIB
SECONDS_LIMIT = 5
_GROWTH_LIMIT = 16 * MIB  # characters that a template may add to the messages


class _Generation(Extension):
    """{% generation %} marks text for training. Here it just renders."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "+"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else side for side in (left, right)]
        builds = sizes != [left, right] and all(isinstance(size, int) for size in sizes)
        if builds and super().call_binop(context, operator, *sizes) > 4 * _GROWTH_LIMIT:
            raise OverflowError("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refused the conversation: {message}")


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


@lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


def reasoning_field(source: str) -> str | None:
    return next((n for n in ("reasoning_content", "thinking") if f".{n}" in source or f"'{n}'" in source), None)


def _as_dict(message: Message, field: str | None) -> dict[str, str]:
    """Past reasoning goes in the template's field for it. Without one, only what was written in the text stays."""
    if field and any(isinstance(part, Reasoning) for part in message.parts):
        thought, answer, _ = split(message.parts)
        return {"role": message.role, "content": answer, field: thought}
    return {"role": message.role, "content": spell([part for part in message.parts if not is_apart(part)])}


def render(source: str, messages: Sequence[Message], *, bos: str = "", eos: str = "", thinking: str = "auto") -> str:
    """The prompt for the next reply."""
    if len(source) > SIZE_LIMIT:
        raise InputError(f"the chat template is over the limit of {SIZE_LIMIT // MIB} MiB")
    variables: dict[str, Any] = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}
    field = reasoning_field(source)
    variables["messages"] = [_as_dict(message, field) for message in messages]
    if thinking != "auto":
        variables["enable_thinking"] = thinking == "on"
    room, parts = _GROWTH_LIMIT + sum(len(message.content) for message in messages), []
    try:
        with time_limit(SECONDS_LIMIT, "the chat template"):
            for part in _compile(source).generate(variables):
                parts.append(part)
                if (room := room - len(part)) < 0:
                    raise OverflowError("its output is too long")
        prompt = "".join(parts)
        prompt.encode()
    except InputError:
        raise
    except Exception as error:  # a template can raise anything that Python can
        raise InputError(f"the chat template failed: {error or type(error).__name__}") from None
    return prompt
