"""Settings that are written as flags inside one text."""

import shlex
from typing import Any

from tokenglass.configs.errors import InputError
from tokenglass.configs.schema import SPECS, find

_SWITCHES = {flag: (name, value) for name, spec in SPECS.items() for flag, value in spec.switches.items()}


def side(text: str) -> dict[str, Any]:
    """The settings in one argument, as flags or as name=value."""
    changes: dict[str, Any] = {}
    try:
        words = shlex.split(text)
        while words:
            key, equals, value = words.pop(0).partition("=")
            if key in _SWITCHES and not equals and (not words or words[0].startswith("-") or "=" in words[0]):
                changes.update([_SWITCHES[key]])
                continue
            spec, value = find(key), value if equals else words.pop(0)
            changes[spec.name] = (*changes.get(spec.name, ()), value) if spec.default == () and value else value
    except (ValueError, IndexError):
        raise InputError(f"a side takes pairs such as '-ctk q4_0' or flash_attn=off, not {text!r}") from None
    return changes
