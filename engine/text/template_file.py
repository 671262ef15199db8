"""The file that --chat-template-file names: Jinja, or a checkpoint's JSON with the template inside."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, read_text


def read_template(path: Path, with_tools: bool) -> str:
    """Of several named templates, this takes the one that transformers would: `tool_use` with tools, or `default`."""
    text = read_text(path)
    config = _json_object(text)
    if config is None:
        if path.suffix.lower() == ".json":
            raise InputError(f"{path} is not a JSON object, as a tokenizer_config.json is")
        return text
    template = config.get("chat_template")
    if template is None and (beside := path.with_name("chat_template.jinja")).is_file():
        return read_text(beside)  # where transformers now saves it
    if isinstance(template, list):
        by_name = {str(each.get("name")): each.get("template") for each in template if isinstance(each, dict)}
        template = by_name["tool_use"] if with_tools and "tool_use" in by_name else by_name.get("default")
    if not isinstance(template, str):
        raise InputError(f"{path} has no default chat_template, and there is no chat_template.jinja beside it")
    return template


@lru_cache(maxsize=1)  # each request asks several times, and such a file can have a megabyte
def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
