"""Scenario files: real work, scripted in TOML."""

import re
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tokenglass.configs import InputError, Settings, loader
from tokenglass.configs.schema import find
from tokenglass.diagnostics.detectors.reply.structure import Schemas
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Reply
from tokenglass.engine.text.parser import split

_BUNDLED = Path(loader.__file__).parent / "scenarios"


class Called(BaseModel, extra="forbid"):
    name: str
    arguments: dict[str, Any] = {}


class Turn(BaseModel, extra="forbid"):
    prompt: str = Field(min_length=1)
    expect: str | list[str] = []  # the reply must contain each of these, in any case
    expect_regex: re.Pattern[str] | None = None  # the answer must have a match
    expect_schema: dict[str, Any] | None = None  # the answer must be JSON that fits this
    expect_call: str | Called | None = None  # a tool's name, or a table with its `name` and some `arguments`
    reset: bool = False  # start a new conversation, on an empty cache
    sampling: dict[str, Any] = {}

    @property
    def text(self) -> str:
        """The prompt, with each {prose:N} replaced by N words of English."""
        return re.sub(r"\{prose:(\d{1,6})\}", lambda match: words(int(match[1])), self.prompt)

    @property
    def expects(self) -> bool:
        return bool(self.expect or self.expect_regex or self.expect_call) or self.expect_schema is not None

    def missed(self, reply: Reply) -> str | None:
        """The first expectation that a reply does not meet, in words."""
        answer, call = split(reply.parts).answer, self.expect_call
        wanted = Called(name=call) if isinstance(call, str) else call
        if not self.met_by(reply.text):
            return f"expected {self.expect!r}"
        if self.expect_regex and not self.expect_regex.search(answer):
            return f"expected a match of {self.expect_regex.pattern!r}"
        schemas = Schemas()
        if self.expect_schema is not None and (wrong := schemas.misfit(answer, self.expect_schema)):
            return f"the answer {wrong}"
        if schemas.unchecked:
            return schemas.unchecked[0].rstrip(".")
        if wanted and not any(
            c.name == wanted.name and wanted.arguments.items() <= (c.values or {}).items() for c in reply.calls
        ):
            return f"expected a call of {wanted.name}" + f" with {wanted.arguments}" * bool(wanted.arguments)
        return None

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
        for turn in scenario.turn:
            Settings().changed(json_schema=turn.expect_schema or None)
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
