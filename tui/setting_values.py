"""A setting's value to and from the text that is typed in the chat."""

import json
from typing import Any

from tokenglass.configs import Settings
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT
from tokenglass.configs.spec import Spec


def format_value(value: Any) -> str:
    """A setting's value as it would be typed."""
    if value in (None, (), []):
        return "unset"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple | list) or "\n" in str(value):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def origin_note(settings: Settings, name: str) -> str:
    """Where a value comes from, to follow it in brackets. It is empty for a built-in default or one given directly."""
    if settings.comes_from(name, Origin.DEFAULT, Origin.GIVEN):
        return ""
    if settings.comes_from(name, Origin.SET_COMMAND):  # also by a form or a key
        return " (set here)"
    return f" ({settings.origin(name)})"


def format_with_origin(settings: Settings, name: str, max_length: int | None = None) -> str:
    """A setting's value, cut to `max_length`, and where it comes from."""
    value = format_value(getattr(settings, name))
    return value[:max_length] + origin_note(settings, name)


def parse_value(spec: Spec, text: str) -> Any:
    """The value that a typed text stands for. The schema checks it, and converts what is still text."""
    if text in ("", "default", "unset"):
        return DEFAULT
    if text == "off" and spec.form:
        return spec.default
    # JSON gives several stop strings, or one with a newline.
    takes_json = not spec.bounds and spec.name != "tools"
    if takes_json and text.startswith(("[", '"')):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    return text


def choices_for(spec: Spec) -> tuple[str, ...]:
    """All the values that a setting takes, as they are typed. There are none if it takes any number or text."""
    return ("true", "false") if spec.type is bool else spec.choices
