"""Running a chat template. It is untrusted, so it gets a sandbox and limits."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Name, Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenglass.configs import MIB, InputError
from tokenglass.engine.system.watchdog import time_limit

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

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a queue. Neither call can grow a list faster than the template runs."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else side for side in (left, right)]
        builds = sizes != [left, right] and all(isinstance(size, int) for size in sizes)
        if builds and super().call_binop(context, operator, *sizes) > 4 * _GROWTH_LIMIT:
            raise OverflowError("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refused the conversation: {message}")


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    value = list(value) if isinstance(value, Iterator) else value  # as `map` gives
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


@lru_cache(maxsize=4)
def _compile(source: str) -> tuple[jinja2.Template, frozenset[str]]:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    tree = environment.parse(source)
    return environment.from_string(tree), frozenset(name.name for name in tree.find_all(Name) if name.ctx == "load")


@contextmanager
def _guarded(source: str) -> Iterator[None]:
    if len(source) > SIZE_LIMIT:
        raise InputError(f"the chat template is over the limit of {SIZE_LIMIT // MIB} MiB")
    try:
        with time_limit(SECONDS_LIMIT, "the chat template"):
            yield
    except InputError:
        raise
    except Exception as error:  # a template can raise anything that Python can
        raise InputError(f"the chat template failed: {error or type(error).__name__}") from None


def names(source: str) -> frozenset[str]:
    """Every variable that the template reads, its own included."""
    with _guarded(source):
        return _compile(source)[1]


def run(source: str, variables: dict[str, Any], given: int = 0) -> str:
    """`given` is the number of characters in the messages."""
    room, parts = _GROWTH_LIMIT + given, []
    with _guarded(source):
        for part in _compile(source)[0].generate(variables):
            parts.append(part)
            if (room := room - len(part)) < 0:
                raise OverflowError("its output is too long")
        (prompt := "".join(parts)).encode()
    return prompt
