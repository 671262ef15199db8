"""What the settings for tools and structured output ask of a reply."""

import json
from typing import Any

from tokenglass.configs import InputError, Settings

CHOICES = ("auto", "none", "required")  # any other --tool-choice is the name of a tool
NONE = {"tools": None, "tool_choice": "auto", "json_schema": None, "grammar": None}  # the settings for a free reply


def functions(settings: Settings) -> dict[str, dict[str, Any]]:
    """Every tool's function, by its name, whether or not the model is shown it."""
    tools = json.loads(settings.tools or "[]")
    return {tool["function"]["name"]: tool["function"] for tool in tools}


def offered(settings: Settings) -> list[dict[str, Any]]:
    """The tools that the model is shown, in OpenAI's shape."""
    if not settings.tools or settings.tool_choice == "none" or settings.raw:
        return []
    tools: list[dict[str, Any]] = json.loads(settings.tools)
    return tools


def must_call(settings: Settings) -> bool:
    """Whether the reply has to be a tool call."""
    return settings.tool_choice not in ("auto", "none")


def constrains(settings: Settings) -> bool:
    """Whether the reply is sampled under a grammar."""
    return bool(settings.json_schema or settings.grammar or must_call(settings))


def require_consistent(settings: Settings) -> None:
    """Raise InputError if these settings contradict each other.

    They can be set one at a time, so they are compared only when a reply is asked for.
    """
    tool_choice = f"--tool-choice {settings.tool_choice}"
    if settings.grammar and (settings.json_schema or must_call(settings)):
        other = "--json-schema" if settings.json_schema else tool_choice
        raise InputError(f"--grammar-file cannot go with {other}: each decides the whole answer")
    if must_call(settings) and not offered(settings):
        needs = "--tools, and no --raw" if settings.raw else "--tools"
        raise InputError(f"{tool_choice} needs {needs}")
    names = functions(settings)
    if settings.tool_choice not in CHOICES and settings.tool_choice not in names:
        raise InputError(f"--tool-choice is {', '.join(CHOICES)} or one of {', '.join(names):.200}")
