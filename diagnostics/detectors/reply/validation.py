"""JSON against a schema, in bounded time. Keywords are replaced where jsonschema errs or can take for ever."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import attrs
import jsonschema
import referencing.exceptions
from jsonschema import ValidationError
from jsonschema.exceptions import relevance
from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokenglass.configs import one_line
from tokenglass.engine.text.literals import parse_json

Errors = Iterator[ValidationError]
# jsonschema calls a keyword with the validator, the keyword's value, the JSON value, and the schema around it.
Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]

SECONDS_LIMIT = 2.0  # of this thread's CPU time, so that a busy machine changes no result
_STACK_SHARE = 0.75  # of Python's recursion limit
_INVERTING = ("not", "oneOf", "if", "contains")  # under these, passing a keyword unchecked can make a false fault


class _OutOfTime(Exception):
    """Ends a validation that has reached its deadline."""


class _Outcome(NamedTuple):
    """What came of checking one value against one $ref."""

    error: ValidationError | None
    skipped: list[str]  # the first reason for which a part was not checked, if there was one


def deadline() -> float:
    """When a validation that begins now must end."""
    return time.thread_time() + SECONDS_LIMIT


def misfit(text: str, schema: dict[str, Any], deadline: float) -> tuple[str | None, list[str]]:
    """What is wrong with this JSON, as the rest of a sentence; and the reasons why parts of it were not checked."""
    try:
        value = parse_json(text)
    except ValueError as syntax_error:
        return f"is not JSON: {syntax_error}", []
    validation = _Validation(schema, deadline)
    error = validation.run(value)
    if error is None:
        return None, validation.skipped
    problem = f"does not fit the schema at {one_line(error.json_path, 60)}: {one_line(error.message, 160)}"
    return problem, validation.skipped


class _Validation:
    """Checks one value against one schema. A method that is named after a keyword replaces jsonschema's."""

    def __init__(self, schema: dict[str, Any], deadline: float) -> None:
        self.skipped: list[str] = []  # a reason for each time that something was not checked
        self._schema = schema
        self._deadline = deadline
        self._outcomes: dict[tuple[int, int], _Outcome] = {}  # by the ids of the schema with the $ref, and of the value
        self._draft: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        self._stock_keywords: dict[str, Any] = self._draft.VALIDATORS

    def run(self, value: Any) -> ValidationError | None:
        """The error to show. None if the value fits, or if the validation could not finish: see `skipped`."""
        try:
            return _clearest_error(self._validator().iter_errors(value))
        except _OutOfTime:
            self.skipped.append(f"validation was stopped after {SECONDS_LIMIT:g} s")
        except RecursionError:
            self.skipped.append("it is nested too deeply, or a $ref leads to itself")
        except referencing.exceptions.Unresolvable:
            self.skipped.append("a $ref leads to no schema in the request")
        except Exception:  # a $ref can lead to parts that were never checked as a schema, and those raise anything
            self.skipped.append("a part of the schema is not valid")
        return None

    def _validator(self) -> Any:
        """A validator of the schema's draft, with our keywords, and with the limits checked at every keyword."""
        replacements: dict[str, Keyword] = {
            "$ref": self._reference,
            "type": self._type,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": self._unevaluated_properties,
        }
        keywords = {}
        for name, stock_keyword in self._stock_keywords.items():
            keyword = replacements.get(name, stock_keyword)
            if name in _INVERTING:
                keyword = self._silent_after_a_skip(keyword)
            keywords[name] = self._within_limits(keyword)
        validator_class = jsonschema.validators.extend(self._draft, keywords)  # type: ignore[no-untyped-call]
        validator_class.evolve = attrs.evolve  # its own goes back to the stock keywords at each $schema
        return validator_class(self._schema, registry=referencing.Registry())  # an empty registry fetches nothing

    def _within_limits(self, keyword: Keyword) -> Keyword:
        """The keyword, made to raise once the time or the stack is used up."""

        def limited(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterable[ValidationError] | None:
            if time.thread_time() > self._deadline:
                raise _OutOfTime
            if _stack_is_deep():
                raise RecursionError
            return keyword(validator, wanted, value, schema)

        return limited

    def _silent_after_a_skip(self, keyword: Keyword) -> Keyword:
        """The keyword, made to report no error if anything under it went unchecked."""

        def cautious(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterable[ValidationError]:
            skips_before = len(self.skipped)
            errors = list(keyword(validator, wanted, value, schema) or ())
            return errors if len(self.skipped) == skips_before else []

        return cautious

    def _reference(self, validator: Any, target: str, value: Any, schema: Any) -> Errors:
        """Follow a $ref once for each value. Every branch of a recursive union would check all below it again."""
        key = (id(schema), id(value))
        if key not in self._outcomes:
            skips_before = len(self.skipped)
            error = _clearest_error(self._stock_keywords["$ref"](validator, target, value, schema))
            self._outcomes[key] = _Outcome(error, self.skipped[skips_before : skips_before + 1])
        error, skipped = self._outcomes[key]
        self.skipped += skipped
        if error:
            yield ValidationError(error.message, path=error.absolute_path)  # a copy, since jsonschema adds to its path

    def _type(self, validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        """Allow null where OpenAPI's `nullable` does."""
        if value is None and schema.get("nullable"):
            return
        yield from self._stock_keywords["type"](validator, wanted, value, schema)

    def _matches(self, pattern: str, text: str) -> bool | None:
        """Whether the text matches. None, with a reason in `skipped`, if the pattern cannot be run in bounded time."""
        matcher = _matcher(pattern)
        if matcher is None:
            self.skipped.append(f"the pattern {one_line(pattern, 40)} is invalid or needs backtracking")
            return None
        return matcher.isinstance_python(text)

    def _pattern(self, validator: Any, pattern: str, value: Any, _: Any) -> Errors:
        if isinstance(value, str) and self._matches(pattern, value) is False:
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, schemas: dict[str, Any], value: Any, _: Any) -> Errors:
        if not isinstance(value, dict):
            return
        for name in value:
            for pattern, schema in schemas.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value[name], schema, path=name, schema_path=pattern)

    def _additional_properties(self, validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        """Count as known the names that match a pattern, or may, so that jsonschema runs no pattern itself."""
        known = dict(schema.get("properties", {}))
        patterns = schema.get("patternProperties", ())
        if isinstance(value, dict):
            for name in value:
                if any(self._matches(pattern, name) is not False for pattern in patterns):
                    known[name] = True
        yield from self._stock_keywords["additionalProperties"](validator, wanted, value, {"properties": known})

    def _unevaluated_properties(self, validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        if '"patternProperties"' in json.dumps(self._schema):  # jsonschema would match them with Python's re
            self.skipped.append("unevaluatedProperties is not checked beside patternProperties")
        else:
            yield from self._stock_keywords["unevaluatedProperties"](validator, wanted, value, schema)


def _stack_is_deep() -> bool:
    """Whether the stack is near Python's limit. jsonschema's tables are in Rust, and panic at a RecursionError."""
    try:
        sys._getframe(int(sys.getrecursionlimit() * _STACK_SHARE))
    except ValueError:
        return False
    return True


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> SchemaValidator | None:
    """The pattern in pydantic's engine, which never backtracks. None if that refuses it."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return None


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Errors:
    """Divide in decimals, since 19.99 is no multiple of 0.01 as a float."""
    if not validator.is_type(value, "number"):
        return
    if value in (math.inf, -math.inf) or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(validator: Any, wanted: bool, value: Any, _: Any) -> Errors:
    """Compare the items through a set, where jsonschema may compare every pair."""
    if not wanted or not isinstance(value, list):
        return
    distinct = {json.dumps(item, sort_keys=True) for item in value}
    if len(distinct) < len(value):
        yield ValidationError("an item comes twice")


def _clearest_error(errors: Iterable[ValidationError]) -> ValidationError | None:
    """The error to show. Of a union's branches, it is from the one that the value follows furthest, if there is one."""
    error = max(errors, key=relevance, default=None)
    if error is None or not error.context:
        return error
    errors_by_branch: dict[object, list[ValidationError]] = {}
    for inner in error.context:
        branch = next(iter(inner.relative_schema_path), None)
        errors_by_branch.setdefault(branch, []).append(inner)
    furthest = max(map(_reach, errors_by_branch.values()))
    best_branches = [branch_errors for branch_errors in errors_by_branch.values() if _reach(branch_errors) == furthest]
    if len(best_branches) > 1:
        return error
    return _clearest_error(best_branches[0])


def _reach(errors: list[ValidationError]) -> tuple[int, bool]:
    """How deep the value gets before its first error, and whether it has the right type there."""
    return min((len(error.relative_path), error.validator != "type") for error in errors)
