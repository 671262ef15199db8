"""The file that --chat-template-file names: Jinja, or a checkpoint's JSON with the template inside."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, read_text


def read_template(path: Path, with_tools: bool) -> str:
    """Read the source of the template in this file. `with_tools` chooses among several named templates."""
    text = read_text(path)
    config = _json_object(text)
    if config is None:
        if path.suffix.lower() == ".json":
            raise InputError(f"{path} is not a JSON object, as a tokenizer_config.json is")
        return text

    template = config.get("chat_template")
    separate_file = path.with_name("chat_template.jinja")  # where newer versions of transformers save it
    if template is None and separate_file.is_file():
        return read_text(separate_file)
    if isinstance(template, list):
        template = _choose_named_template(template, with_tools)
    if not isinstance(template, str):
        raise InputError(f"{path} has no default chat_template, and there is no chat_template.jinja beside it")
    return template


def _choose_named_template(entries: list[Any], with_tools: bool) -> Any:
    """Take the template that transformers would: `tool_use` if there are tools, and otherwise `default`."""
    by_name = {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
    if with_tools and "tool_use" in by_name:
        return by_name["tool_use"]
    return by_name.get("default")


@lru_cache(maxsize=1)  # each request asks several times, and such a file can have a megabyte
def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
