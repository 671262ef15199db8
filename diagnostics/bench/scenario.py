"""Scenario files: real work, scripted in TOML."""

import re
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tokenglass.configs import InputError, Settings, loader
from tokenglass.configs.schema import find
from tokenglass.diagnostics.tokens.texts import PROSE

_BUNDLED = Path(loader.__file__).parent / "scenarios"


class Turn(BaseModel, extra="forbid"):
    prompt: str = Field(min_length=1)
    expect: str | list[str] = []  # the reply must contain each of these, in any case
    reset: bool = False  # start a new conversation, on an empty cache
    sampling: dict[str, Any] = {}

    @property
    def text(self) -> str:
        """The prompt, with each {prose:N} replaced by N words of English."""
        return re.sub(r"\{prose:(\d{1,6})\}", lambda match: words(int(match[1])), self.prompt)

    def met_by(self, reply: str) -> bool:
        wanted = [self.expect] if isinstance(self.expect, str) else self.expect
        return all(text.casefold() in reply.casefold() for text in wanted)


class Scenario(BaseModel, extra="forbid"):
    name: str = ""
    description: str = ""
    settings: dict[str, Any] = {}
    turn: list[Turn] = Field(min_length=1)


def words(count: int) -> str:
    return " ".join(islice(cycle(PROSE.split()), count))


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUNDLED.glob("*.toml"))}


def load(name: str) -> Scenario:
    """A file, or a bundled scenario by name."""
    path = Path(name) if Path(name).is_file() else bundled().get(name)
    if path is None:
        raise InputError(f"no such scenario: {name}; the bundled ones are {', '.join(bundled())}")
    table = loader.parse_table(path)
    try:
        scenario = Scenario.model_validate(table)
        for values in (scenario.settings, *(turn.sampling for turn in scenario.turn)):
            Settings().changed(values)
        if others := [key for turn in scenario.turn for key in turn.sampling if find(key).group != "Sampling"]:
            raise InputError(f"{others[0]} is not a sampling setting; put it under [settings]")
    except ValidationError as error:
        first = error.errors()[0]
        where = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"][:3])
        hint = "; each turn starts with a line [[turn]]" if first["loc"] == ("turn",) else ""
        raise InputError(f"{path}: {where}: {first['msg'].lower()}{hint}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    scenario.name = scenario.name or path.stem
    return scenario
