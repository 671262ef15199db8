"""The syntax of the settings that have one, as llama.cpp's tools spell it. A ValueError says what was expected."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

_TYPES: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "str": str}
_TYPES["bool"] = lambda text: bool(["false", "true"].index(text))
_LONGEST = 127  # bytes of a key or a value that llama.cpp's override holds


def kept_if(parse: Callable[[str], object]) -> Callable[[str], str]:
    def check(text: str) -> str:
        parse(text)
        return text

    return check


def adapter(text: str) -> tuple[str, float]:
    """A LoRA's file and scale."""
    found = re.fullmatch(r"(.+):(-?(?:\d{1,6}\.?\d*|\.\d+))", text)
    return (found[1], float(found[2])) if found else (text, 1.0)


def lasting_adapter(text: str) -> str:
    """With an absolute path, so that a trace finds it from any folder."""
    file = adapter(text)[0]
    return os.path.abspath(os.path.expanduser(file)) + text[len(file) :]


def overrides(*texts: str) -> dict[str, Any]:
    values = {}
    for text in (part for each in texts for part in re.split(r",(?=[\w.-]+=(?:int|float|bool|str):)", each)):
        try:
            key, kind, given = re.split("[=:]", text, maxsplit=2)
            value = values[key] = _TYPES[kind](given)
            if not key or (kind in ("int", "float") and not abs(value) < 2**63):
                raise ValueError
        except (KeyError, ValueError):
            raise ValueError(f"takes KEY=TYPE:VALUE with int, float, bool or str, not {text!r:.80}") from None
        if max(len(key.encode()), len(given.encode())) > _LONGEST:
            raise ValueError(f"takes keys and values of up to {_LONGEST} bytes")
    return values


def placements(*texts: str) -> list[tuple[str, str]]:
    """Each pattern with its device."""
    found = []
    for text in texts:
        pairs = re.findall(r"([^=]+)=([^=,]+)(?:,|$)", text)
        if ",".join(map("=".join, pairs)) != text:
            raise ValueError(f"takes PATTERN=DEVICE, such as exps=CPU, not {text!r:.80}")
        for pattern, _ in pairs:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"has a bad regular expression, {pattern!r:.80}: {error}") from None
        found += pairs
    return found


def biases(*texts: str) -> dict[int, float]:
    found: dict[int, float] = {}
    for text in (part.strip() for each in texts for part in each.split(",")):
        if not (match := re.fullmatch(r"([0-9]{1,9})([+-](?:[0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+|inf))", text)):
            raise ValueError(f"takes a token's id and a signed bias, such as 15043+1 or 15043-inf, not {text!r:.80}")
        bias = min(float(match[2]), 1e6)  # +inf would leave no finite distribution
        found[int(match[1])] = found.get(int(match[1]), 0) + bias
    return found


def variables(text: str | None) -> dict[str, Any]:
    try:
        table = json.loads(text or "{}")
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise ValueError(f'takes a JSON object such as {{"enable_thinking": false}}, not {text!r:.80}')
    if "messages" in table:
        raise ValueError("cannot replace the messages")
    return table
