"""Running a chat template. It is untrusted, so it gets Jinja's sandbox and limits on its size, time and output."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Name, Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenglass.configs import MIB, InputError
from tokenglass.engine.system.watchdog import time_limit

_SOURCE_LIMIT = MIB  # characters
_SECONDS_LIMIT = 5
_GROWTH_LIMIT = 16 * MIB  # characters that a template may add to the messages
_VALUE_LIMIT = 4 * _GROWTH_LIMIT  # the length of a string or list that it may build with + or *


def variable_names(source: str) -> frozenset[str]:
    """Every variable that the template reads, including those that it sets itself."""
    with _guarded(source):
        return _compile(source).variable_names


def run(source: str, variables: dict[str, Any], input_size: int) -> str:
    """Render the template. `input_size` is the number of characters in the messages. A failure is an InputError."""
    room = input_size + _GROWTH_LIMIT
    chunks = []
    with _guarded(source):
        for chunk in _compile(source).template.generate(variables):
            chunks.append(chunk)
            room -= len(chunk)
            if room < 0:
                raise OverflowError("its output is too long")
        prompt = "".join(chunks)
        prompt.encode()  # raises for a lone surrogate, which could not be tokenised
    return prompt


@contextmanager
def _guarded(source: str) -> Iterator[None]:
    """Hold work on a template to the limits of size and time, and make an InputError of whatever it raises."""
    if len(source) > _SOURCE_LIMIT:
        raise InputError(f"the chat template is over the limit of {_SOURCE_LIMIT // MIB} MiB")
    try:
        with time_limit(_SECONDS_LIMIT, "the chat template"):
            yield
    except InputError:
        raise
    except Exception as error:  # a template can raise anything that Python can
        raise InputError(f"the chat template failed: {error or type(error).__name__}") from None


class _Compiled(NamedTuple):
    template: jinja2.Template
    variable_names: frozenset[str]


@lru_cache(maxsize=4)
def _compile(source: str) -> _Compiled:
    """Compile a template, with the options, filters and functions that chat templates expect."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    tree = environment.parse(source)
    template = environment.from_string(tree)
    names = frozenset(node.name for node in tree.find_all(Name) if node.ctx == "load")
    return _Compiled(template, names)


class _Generation(Extension):
    """The {% generation %} block, which marks text for training. Here it only renders its content."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which a list can be a queue and no operator can fill the memory."""

    intercepted_binops = frozenset({"*", "+"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Also allow `append` and `pop`, for Kimi's templates. Neither grows a list faster than the template runs."""
        if type(obj) is list and attr in ("append", "pop"):
            return True
        return super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Apply + or *, unless the result would be too long. The same operator on the lengths tells that."""
        if _is_sequence(left) or _is_sequence(right):
            sizes = [len(operand) if _is_sequence(operand) else operand for operand in (left, right)]
            measurable = all(isinstance(size, int) for size in sizes)
            if measurable and super().call_binop(context, operator, *sizes) > _VALUE_LIMIT:
                raise OverflowError("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, str | list | tuple)


def _raise_exception(message: str) -> NoReturn:
    raise InputError(f"the chat template refused the conversation: {message}")


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write plain JSON. Jinja's own filter escapes HTML."""
    if isinstance(value, Iterator):  # as the `map` filter gives
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
