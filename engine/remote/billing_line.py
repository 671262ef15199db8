"""The line with which Claude Code begins its system prompt. One value in it changes with every request."""

import re

_CHANGING_VALUE = re.compile(r"\Ax-anthropic-billing-header:[^\n]{0,200}?\bcch=(\w+)")


def end_of_changing_value(system: str) -> int | None:
    """Where that value ends in a system prompt, if the prompt has the line."""
    value = _CHANGING_VALUE.match(system)
    return value.end() if value else None


def with_constant_value(system: str) -> str:
    value = _CHANGING_VALUE.match(system)
    if not value:
        return system
    return system[: value.start(1)] + "0" * len(value[1]) + system[value.end() :]
