"""Settings that are written as flags inside one argument, as in `diff --b "-ctk q4_0"`."""

from typing import Any

from tokenglass.configs import shell
from tokenglass.configs.errors import InputError
from tokenglass.configs.schema import SPECS, find

# The setting behind each flag that needs no value, such as --mmap and --no-mmap.
_SWITCH_SPECS = {flag: spec for spec in SPECS.values() for flag in spec.switches}


def parse_side(text: str) -> dict[str, Any]:
    """The unchecked settings of one side of a comparison, written as flags or as name=value."""
    try:
        words = shell.split(text)
    except ValueError:
        raise _not_pairs(text) from None
    return parse_words(words)


def parse_words(words: list[str]) -> dict[str, Any]:
    """The same, from words that are already split."""
    changes: dict[str, Any] = {}
    left = list(words)
    try:
        while left:
            _take_setting(left, changes)
    except (ValueError, IndexError):
        raise _not_pairs(" ".join(words)) from None
    return changes


def _not_pairs(text: str) -> InputError:
    return InputError(f"a side takes pairs such as '-ctk q4_0' or flash_attn=off, not {text!r}")


def _take_setting(words: list[str], changes: dict[str, Any]) -> None:
    """Move the first setting from `words` to `changes`. Raises IndexError if its value is missing."""
    key, equals, value = words.pop(0).partition("=")
    if key in _SWITCH_SPECS and not equals and not _starts_with_value(words):
        spec = _SWITCH_SPECS[key]
        changes[spec.name] = spec.switches[key]
        return

    spec = find(key)
    if not equals:
        value = words.pop(0)
    if spec.repeatable and value:
        earlier_values = changes.get(spec.name, ())
        changes[spec.name] = (*earlier_values, value)
    else:
        changes[spec.name] = value


def _starts_with_value(words: list[str]) -> bool:
    """Whether the next word is a value, and not another flag or a name=value."""
    return bool(words) and not words[0].startswith("-") and "=" not in words[0]
