"""The `mcpServers` file that other MCP clients read too."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from tokenglass.configs import InputError
from tokenglass.engine.text.requests import read_json

_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")  # ${NAME} or ${NAME:-default}


@dataclass
class ServerEntry:
    """One server: a command that speaks MCP on its standard streams, or an address."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str = ""
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)


def read_server_file(path: Path, note: Callable[[str], object]) -> dict[str, ServerEntry]:
    """The servers that are not disabled, by name. `note` is told of keys that have no effect. Raises InputError."""
    document = read_json(path, 'an object with "mcpServers"')
    records = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(records, dict):
        raise InputError(f'{path} must hold {{"mcpServers": {{NAME: {{"command": …, "args": […]}}}}}}')
    entries = {}
    for name, record in records.items():
        if isinstance(record, dict) and record.pop("disabled", False):
            continue
        try:
            entries[name] = _entry(record)
        except InputError as error:
            raise InputError(f"{path}: the server {name} {error}") from None
        unused = [key for key, value in record.items() if value and not hasattr(entries[name], key)]
        if unused:
            note(f"In {path}, these keys of {name} have no effect: {', '.join(unused)}.")
    if not entries:
        raise InputError(f"{path} names no server that is enabled")
    return entries


def _entry(record: Any) -> ServerEntry:
    try:
        entry = TypeAdapter(ServerEntry).validate_python(_with_variables(record))
    except ValidationError as error:
        fault = error.errors()[0]  # without its input, which may be a key
        place = ".".join(map(str, fault["loc"])) or "entry"
        raise InputError(f"has a wrong {place}: {fault['msg']}") from None
    if bool(entry.command) == bool(entry.url):
        raise InputError('needs either a "command" or a "url"')
    for name, value in entry.headers.items():
        entry.headers[name] = value.strip()
        if not (value.isascii() and value.strip().isprintable()):  # httpx would refuse it, and quote it
            raise InputError(f"has a character in its header {name} that no header can hold")
    return entry


def _with_variables(value: Any) -> Any:
    """A JSON value with the environment's variables filled into its texts."""
    if isinstance(value, dict):
        return {key: _with_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_variables(item) for item in value]
    return _VARIABLE.sub(_variable_value, value) if isinstance(value, str) else value


def _variable_value(match: re.Match[str]) -> str:
    value = os.environ.get(match["name"], match["default"])
    if value is None:
        raise InputError(f"needs the variable {match['name']}, which is not set")
    return value
