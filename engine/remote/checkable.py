"""The tools and the schema of another client's request, as far as they can be read. A server may have taken more."""

import json
from typing import Any

from tokenglass.configs import documents, one_line
from tokenglass.engine.text.literals import member, to_json

Tool = dict[str, Any]


def checkable(asked: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings of `asked_for` without what cannot be read, and a sentence for each thing that is left out."""
    values = dict(asked)
    unchecked: list[str] = []
    if "tools" in values:
        values["tools"] = _readable_tools(json.loads(values["tools"]), unchecked)
        if values["tools"] is None:
            del values["tools"]
    if "json_schema" in values:
        try:
            documents.schema(values["json_schema"])
        except ValueError as error:
            del values["json_schema"]
            unchecked.append(f"The answer is not checked against its schema: the request {error}.")
    return values, unchecked


def _readable_tools(items: list[Any], unchecked: list[str]) -> str | None:
    """The `tools` setting for these items. It adds a sentence to `unchecked` for each one that it cannot read.

    A tool whose parameters cannot be read keeps its name, so that a call of it is not taken for an invented one.
    """
    tools: dict[str, Tool] = {}
    for item in items:
        name = member(item, "function", "name") or member(item, "name")
        if not name or not isinstance(name, str):
            unchecked.append("A tool without a name is left out of the checks.")
            continue
        try:
            tools[name] = _read_tool(item, namesake=tools.get(name))
        except ValueError as error:
            tools[name] = _read_tool({"name": name})
            unchecked.append(f"The arguments of {one_line(name, 60)} are not checked: the request {error}.")
    if not tools:
        return None
    try:
        return documents.tools(to_json(list(tools.values())))
    except ValueError as error:
        unchecked.append(f"No call is checked: the list of tools {error}.")
        return None


def _read_tool(item: Any, namesake: Tool | None = None) -> Tool:
    """A tool in OpenAI's shape. Raises ValueError if it is malformed, or differs from an earlier one of its name."""
    tool: Tool = json.loads(documents.tools(to_json([item])))[0]
    if namesake and namesake["function"]["parameters"] != tool["function"]["parameters"]:
        raise ValueError("has two different tools of that name")
    return tool
