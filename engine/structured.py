"""What the settings for tools and structured output ask of a reply."""

import json
from typing import Any

from tokenglass.configs import InputError, Settings

CHOICES = ("auto", "none", "required")
NONE = {"tools": None, "tool_choice": "auto", "json_schema": None, "grammar": None}


def functions(settings: Settings) -> dict[str, dict[str, Any]]:
    """Every tool's function, by its name."""
    return {each["function"]["name"]: each["function"] for each in json.loads(settings.tools or "[]")}


def offered(settings: Settings) -> list[dict[str, Any]]:
    return json.loads(settings.tools) if settings.tools and settings.tool_choice != "none" and not settings.raw else []


def must_call(settings: Settings) -> bool:
    return settings.tool_choice not in ("auto", "none")


def constrains(settings: Settings) -> bool:
    return bool(settings.json_schema or settings.grammar or must_call(settings))


def require_consistent(settings: Settings) -> None:
    """These can be set one at a time, so they are compared only when a reply is asked for."""
    if settings.grammar and (settings.json_schema or must_call(settings)):
        other = "--json-schema" if settings.json_schema else f"--tool-choice {settings.tool_choice}"
        raise InputError(f"--grammar-file cannot go with {other}: each decides the whole answer")
    if must_call(settings) and not offered(settings):
        raise InputError(f"--tool-choice {settings.tool_choice} needs --tools{', and no --raw' * settings.raw}")
    if settings.tool_choice not in (*CHOICES, *(names := functions(settings))):
        raise InputError(f"--tool-choice is {', '.join(CHOICES)} or one of {', '.join(names):.200}")
