"""The syntax of the settings that have one, as llama.cpp's tools spell it.

A ValueError says what was expected, and its message reads on from the setting's name.
"""

import json
import os
import re
from collections.abc import Callable
from typing import Any

_MAX_OVERRIDE_BYTES = 127  # of a key or a value, in llama.cpp's struct
_OVERRIDE_NUMBER_LIMIT = 2**63
_MAX_BIAS = 1e6  # +inf would leave no finite distribution

_SCALED_ADAPTER = re.compile(
    r"""
    (?P<file> .+ )
    :
    (?P<scale> -? (?: \d{1,6} \.? \d* | \. \d+ ) )
    """,
    re.VERBOSE,
)
# A comma separates overrides only before another KEY=TYPE:, since a str value may hold commas.
_OVERRIDE_SEPARATOR = re.compile(r",(?=[\w.-]+=(?:int|float|bool|str):)")
_PLACEMENT = re.compile(
    r"""
    (?P<pattern> [^=]+ )
    =
    (?P<device> [^=,]+ )
    (?: , | $ )
    """,
    re.VERBOSE,
)
_BIAS = re.compile(
    r"""
    (?P<token> [0-9]{1,9} )
    (?P<bias> [+-] (?: [0-9]{1,6} (?: \. [0-9]* )? | \. [0-9]+ | inf ) )
    """,
    re.VERBOSE,
)


def checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    """A setting's `form` that keeps a text as it was given, provided that `parse` accepts it."""

    def check(text: str) -> str:
        parse(text)
        return text

    return check


def adapter(text: str) -> tuple[str, float]:
    """The file and the scale of a LoRA that is written as FILE or FILE:SCALE."""
    match = _SCALED_ADAPTER.fullmatch(text)
    if not match:
        return text, 1.0
    return match["file"], float(match["scale"])


def absolute_adapter(text: str) -> str:
    """A LoRA's FILE or FILE:SCALE with an absolute path, so that a trace finds it from any folder."""
    file, _ = adapter(text)
    scale_suffix = text.removeprefix(file)
    return os.path.abspath(os.path.expanduser(file)) + scale_suffix


def overrides(*texts: str) -> dict[str, Any]:
    """The metadata values that --override-kv sets, by key."""
    values = {}
    for text in texts:
        for override in _OVERRIDE_SEPARATOR.split(text):
            key, value = _override(override)
            values[key] = value
    return values


def _override(text: str) -> tuple[str, Any]:
    """The key and the value of one KEY=TYPE:VALUE."""
    expected = f"takes KEY=TYPE:VALUE with int, float, bool or str, not {text!r:.80}"
    try:
        key, type_name, value_text = re.split("[=:]", text, maxsplit=2)
        value = _override_value(type_name, value_text)
    except ValueError:
        raise ValueError(expected) from None
    if not key:
        raise ValueError(expected)
    if max(len(key.encode()), len(value_text.encode())) > _MAX_OVERRIDE_BYTES:
        raise ValueError(f"takes keys and values of up to {_MAX_OVERRIDE_BYTES} bytes")
    return key, value


def _override_value(type_name: str, text: str) -> str | bool | float:
    """A text as a value of the named type. Raises ValueError if it is none, or if there is no such type."""
    if type_name == "str":
        return text
    if type_name == "bool" and text in ("true", "false"):
        return text == "true"
    if type_name in ("int", "float"):
        number = int(text) if type_name == "int" else float(text)
        if abs(number) < _OVERRIDE_NUMBER_LIMIT:  # NaN fails this too
            return number
    raise ValueError


def placements(*texts: str) -> list[tuple[str, str]]:
    """Each pattern of --override-tensor, with its device."""
    all_pairs = []
    for text in texts:
        pairs = _PLACEMENT.findall(text)
        understood = ",".join(f"{pattern}={device}" for pattern, device in pairs)
        if understood != text:
            raise ValueError(f"takes PATTERN=DEVICE, such as exps=CPU, not {text!r:.80}")
        for pattern, _ in pairs:
            _check_pattern(pattern)
        all_pairs += pairs
    return all_pairs


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"has a bad regular expression, {pattern!r:.80}: {error}") from None


def biases(*texts: str) -> dict[int, float]:
    """What --logit-bias adds to each token's logit. Several biases of one token add up."""
    by_token: dict[int, float] = {}
    for text in texts:
        for part in text.split(","):
            token, bias = _bias(part.strip())
            by_token[token] = by_token.get(token, 0) + bias
    return by_token


def _bias(text: str) -> tuple[int, float]:
    match = _BIAS.fullmatch(text)
    if not match:
        raise ValueError(f"takes a token's id and a signed bias, such as 15043+1 or 15043-inf, not {text!r:.80}")
    return int(match["token"]), min(float(match["bias"]), _MAX_BIAS)


def variables(text: str | None) -> dict[str, Any]:
    """The variables that --chat-template-kwargs gives to the template."""
    try:
        table = json.loads(text or "{}")
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise ValueError(f'takes a JSON object such as {{"enable_thinking": false}}, not {text!r:.80}')
    if "messages" in table:
        raise ValueError("cannot replace the messages")
    return table
