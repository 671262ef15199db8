"""A setting's value as it is typed."""

import json
from typing import Any

from tokenglass.configs import Settings
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, Spec


def spelt(value: Any) -> str:
    """A setting's value as it would be typed."""
    if isinstance(value, tuple) or "\n" in str(value):
        return json.dumps(value, ensure_ascii=False) if value else "unset"
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def sourced(settings: Settings, name: str, most: int | None = None) -> str:
    """A value, and where it comes from unless it is the built-in default."""
    value = spelt(getattr(settings, name))[:most]
    if settings.comes_from(name, Origin.DEFAULT, Origin.GIVEN):
        return value
    return f"{value} ({settings.origin(name)})"


def parsed(spec: Spec, text: str) -> Any:
    if text in ("", "default", "unset"):
        return DEFAULT
    if text == "off" and spec.form:
        return spec.default
    if (
        not spec.bounds and spec.name != "tools" and text[0] in '["'
    ):  # JSON gives several stop strings, or one with a newline
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    return text


def options(spec: Spec) -> tuple[str, ...]:
    return ("true", "false") if spec.type is bool else spec.choices
