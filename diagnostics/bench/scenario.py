"""Scenario files: conversations that are scripted in TOML, with the answers that they expect."""

import re
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tokenglass.configs import InputError, Settings, loader
from tokenglass.configs.schema import find
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Reply
from tokenglass.engine.text.parser import split

_BUNDLED_FOLDER = Path(loader.__file__).parent / "scenarios"
_PROSE_PLACEHOLDER = re.compile(r"\{prose:(?P<words>\d{1,6})\}")
_ERROR_LOCATION_DEPTH = 3  # the table, the turn's number and the key


class ExpectedCall(BaseModel, extra="forbid"):
    """A tool that a reply must call, with at least these arguments."""

    name: str
    arguments: dict[str, Any] = {}

    def is_in(self, reply: Reply) -> bool:
        for call in reply.calls:
            given = call.values or {}
            if call.name == self.name and self.arguments.items() <= given.items():
                return True
        return False


class ScenarioTurn(BaseModel, extra="forbid"):
    """One [[turn]] of a scenario file: a user's message, and what the reply is expected to hold."""

    prompt: str = Field(min_length=1)
    expect: str | list[str] = []  # the reply must contain each of these, in any case
    expect_regex: re.Pattern[str] | None = None  # the answer must have a match
    expect_schema: dict[str, Any] | None = None  # the answer must be JSON that fits this
    expect_call: str | ExpectedCall | None = None  # a tool's name, or a table with its `name` and some `arguments`
    reset: bool = False  # start a new conversation, on an empty cache
    sampling: dict[str, Any] = {}

    @property
    def text(self) -> str:
        """The prompt, with each {prose:N} replaced by N words of English."""
        return _PROSE_PLACEHOLDER.sub(lambda placeholder: words(int(placeholder["words"])), self.prompt)

    @property
    def expects(self) -> bool:
        """Whether the turn has any expectation. An empty schema is one: the answer must be JSON."""
        return bool(self.expect or self.expect_regex or self.expect_call) or self.expect_schema is not None

    def unmet_expectation(self, reply: Reply) -> str | None:
        """Describe the first expectation that the reply does not meet, if there is one."""
        answer = split(reply.parts).answer
        if not self._has_expected_texts(reply.text):
            return f"expected {self.expect!r}"
        if self.expect_regex and not self.expect_regex.search(answer):
            return f"expected a match of {self.expect_regex.pattern!r}"
        return self._unmet_schema(answer) or self._unmet_call(reply)

    def _has_expected_texts(self, reply_text: str) -> bool:
        expected = [self.expect] if isinstance(self.expect, str) else self.expect
        return all(text.casefold() in reply_text.casefold() for text in expected)

    def _unmet_schema(self, answer: str) -> str | None:
        """Say how the answer does not fit the schema. A schema that could not be fully checked is not met either."""
        if self.expect_schema is None:
            return None
        schemas = SchemaChecker()
        misfit = schemas.misfit(answer, self.expect_schema)
        if misfit:
            return f"the answer {misfit}"
        if schemas.unchecked:
            return schemas.unchecked[0].rstrip(".")
        return None

    def _unmet_call(self, reply: Reply) -> str | None:
        call = self.expect_call
        if isinstance(call, str):
            call = ExpectedCall(name=call)
        if call is None or call.is_in(reply):
            return None
        if call.arguments:
            return f"expected a call of {call.name} with {call.arguments}"
        return f"expected a call of {call.name}"


class Scenario(BaseModel, extra="forbid"):
    """A scenario file. The fields have the names of its keys."""

    name: str = ""
    description: str = ""
    settings: dict[str, Any] = {}
    turn: list[ScenarioTurn] = Field(min_length=1)


def words(count: int) -> str:
    """This many words of English prose, which repeats when it runs out."""
    return " ".join(islice(cycle(PROSE.split()), count))


def bundled() -> dict[str, Path]:
    """The scenarios that come with Tokenglass, by name."""
    return {path.stem: path for path in sorted(_BUNDLED_FOLDER.glob("*.toml"))}


def load(name: str) -> Scenario:
    """Read and check a scenario, given its file or the name of a bundled one."""
    path = Path(name) if Path(name).is_file() else bundled().get(name)
    if path is None:
        raise InputError(f"no such scenario: {name}; the bundled ones are {', '.join(bundled())}")
    table = loader.parse_table(path)
    try:
        scenario = Scenario.model_validate(table)
        _check_settings(scenario)
    except ValidationError as error:
        raise InputError(f"{path}: {_describe_first_error(error)}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    scenario.name = scenario.name or path.stem
    return scenario


def _check_settings(scenario: Scenario) -> None:
    """Raise InputError for a bad setting or schema. Applying them to the defaults is what checks them."""
    defaults = Settings()
    defaults.changed(scenario.settings)
    for turn in scenario.turn:
        defaults.changed(turn.sampling)
    for turn in scenario.turn:
        defaults.changed(json_schema=turn.expect_schema or None)
    for turn in scenario.turn:
        for key in turn.sampling:
            if find(key).group != "Sampling":
                raise InputError(f"{key} is not a sampling setting; put it under [settings]")


def _describe_first_error(error: ValidationError) -> str:
    """Say where in the file the error is, counting turns from 1, and what it is."""
    first = error.errors()[0]
    location = [part + 1 if isinstance(part, int) else part for part in first["loc"][:_ERROR_LOCATION_DEPTH]]
    where = " ".join(str(part) for part in location)
    description = f"{where}: {first['msg'].lower()}"
    if first["loc"] == ("turn",):
        description += "; each turn starts with a line [[turn]]"
    return description
