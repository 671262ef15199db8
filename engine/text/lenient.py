"""The tools and the schema of another client's request, as far as they can be read. A server may have taken more."""

import json
from typing import Any

from tokenglass.configs import documents, one_line
from tokenglass.engine.text.literals import dumped, member

Tool = dict[str, Any]


def readable(asked: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings of `asked_for` without what cannot be read, and a sentence for each such thing."""
    values = dict(asked)
    unchecked: list[str] = []
    if "tools" in values:
        values["tools"] = _readable_tools(json.loads(values["tools"]), unchecked)
    if "json_schema" in values:
        try:
            documents.schema(values["json_schema"])
        except ValueError as error:
            del values["json_schema"]
            unchecked.append(f"The answer is not checked against its schema: the request {error}.")
    return {name: value for name, value in values.items() if value is not None}, unchecked


def _readable_tools(items: list[Any], unchecked: list[str]) -> str | None:
    """A tool whose parameters cannot be read keeps its name, so that a call of it is not taken for an invented one."""
    tools: dict[str, Tool] = {}
    for item in items:
        name = member(item, "function", "name") or member(item, "name")
        if not name or not isinstance(name, str):
            unchecked.append("A tool without a name is left out of the checks.")
            continue
        try:
            tool = _read(item)
            if _parameters(tools.get(name, tool)) != _parameters(tool):
                raise ValueError("has two different tools of that name")
        except ValueError as error:
            tool = _read({"name": name})
            unchecked.append(f"The arguments of {one_line(name, 60)} are not checked: the request {error}.")
        tools[name] = tool
    try:
        return documents.tools(dumped(list(tools.values()))) if tools else None
    except ValueError as error:
        unchecked.append(f"No call is checked: the list of tools {error}.")
        return None


def _read(item: Any) -> Tool:
    tool: Tool = json.loads(documents.tools(dumped([item])))[0]
    return tool


def _parameters(tool: Tool) -> Any:
    return tool["function"]["parameters"]
