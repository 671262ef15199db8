"""JSON against a schema, in bounded time. Keywords are replaced where jsonschema errs or can take for ever."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import attrs
import jsonschema
import referencing.exceptions
from jsonschema import ValidationError
from jsonschema.exceptions import relevance
from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokenglass.configs import one_line
from tokenglass.engine.text.literals import loaded

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]  # validator, its value, the JSON, the schema

SECONDS_LIMIT = 2.0  # of this thread's CPU time, so that a busy machine changes no result
_STACK_SHARE = 0.75
_INVERTING = ("not", "oneOf", "if", "contains")  # under these, passing a keyword unchecked can make a false fault


class _OutOfTime(Exception):
    pass


def deadline() -> float:
    """When a validation that begins now must end."""
    return time.thread_time() + SECONDS_LIMIT


def misfit(text: str, schema: dict[str, Any], deadline: float) -> tuple[str | None, list[str]]:
    """What is wrong with this JSON, as the rest of a sentence; and the reasons why parts of it were not checked."""
    try:
        value = loaded(text)
    except ValueError as error:
        return f"is not JSON: {error}", []
    check = _Check(schema, deadline)
    fault = check.run(value)
    if fault is None:
        return None, check.skipped
    return f"does not fit the schema at {one_line(fault.json_path, 60)}: {one_line(fault.message, 160)}", check.skipped


class _Check:
    """One value against one schema."""

    def __init__(self, schema: dict[str, Any], deadline: float) -> None:
        self.skipped: list[str] = []  # a reason for each time
        self._schema = schema
        self._deadline = deadline
        self._references: dict[tuple[int, int], tuple[ValidationError | None, list[str]]] = {}
        self._draft: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)

    def run(self, value: Any) -> ValidationError | None:
        try:
            return _plainest(self._validator().iter_errors(value))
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
        own: dict[str, Keyword] = {
            "$ref": self._reference,
            "type": self._type,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": self._unevaluated_properties,
        }
        stock = self._draft.VALIDATORS
        own |= {name: self._unless_skipping(stock[name]) for name in _INVERTING if name in stock}
        keywords = {name: self._timed(own.get(name, keyword)) for name, keyword in stock.items()}
        kind = jsonschema.validators.extend(self._draft, keywords)  # type: ignore[no-untyped-call]
        kind.evolve = attrs.evolve  # its own goes back to the stock keywords at each $schema
        return kind(self._schema, registry=referencing.Registry())  # an empty registry fetches nothing

    def _timed(self, keyword: Keyword) -> Keyword:
        def timed(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterable[ValidationError] | None:
            if time.thread_time() > self._deadline:
                raise _OutOfTime
            if _stack_is_deep():
                raise RecursionError
            return keyword(validator, wanted, value, schema)

        return timed

    def _unless_skipping(self, keyword: Keyword) -> Keyword:
        def cautious(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterable[ValidationError]:
            before = len(self.skipped)
            errors = list(keyword(validator, wanted, value, schema) or ())
            return errors if len(self.skipped) == before else []

        return cautious

    def _reference(self, validator: Any, target: str, value: Any, schema: Any) -> Errors:
        """Once for each value. Every branch of a recursive union would check all that is below it again."""
        key = id(schema), id(value)
        if key not in self._references:
            before = len(self.skipped)
            fault = _plainest(self._draft.VALIDATORS["$ref"](validator, target, value, schema))
            self._references[key] = fault, self.skipped[before : before + 1]
        fault, skipped = self._references[key]
        self.skipped += skipped
        if fault:
            yield ValidationError(fault.message, path=fault.absolute_path)  # a copy, since jsonschema adds to its path

    def _type(self, validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        if not (value is None and schema.get("nullable")):  # OpenAPI's
            yield from self._draft.VALIDATORS["type"](validator, wanted, value, schema)

    def _matches(self, pattern: str, text: str) -> bool | None:
        if matcher := _matcher(pattern):
            return matcher.isinstance_python(text)
        self.skipped.append(f"the pattern {one_line(pattern, 40)} is invalid or needs backtracking")
        return None

    def _pattern(self, validator: Any, pattern: str, value: Any, _: Any) -> Errors:
        if isinstance(value, str) and self._matches(pattern, value) is False:
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, schemas: dict[str, Any], value: Any, _: Any) -> Errors:
        for name in value if isinstance(value, dict) else ():
            for pattern, schema in schemas.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value[name], schema, path=name, schema_path=pattern)

    def _additional_properties(self, validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        known = dict(schema.get("properties", {}))
        for name in value if isinstance(value, dict) else ():
            if any(self._matches(pattern, name) is not False for pattern in schema.get("patternProperties", ())):
                known[name] = True
        yield from self._draft.VALIDATORS["additionalProperties"](validator, wanted, value, {"properties": known})

    def _unevaluated_properties(self, validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        if '"patternProperties"' in json.dumps(self._schema):  # jsonschema would match them with Python's re
            self.skipped.append("unevaluatedProperties is not checked beside patternProperties")
        else:
            yield from self._draft.VALIDATORS["unevaluatedProperties"](validator, wanted, value, schema)


def _stack_is_deep() -> bool:
    """Python's own limit must not be reached: jsonschema's tables are in Rust, and panic at a RecursionError."""
    try:
        sys._getframe(int(sys.getrecursionlimit() * _STACK_SHARE))
    except ValueError:
        return False
    return True


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> SchemaValidator | None:
    """pydantic's engine never backtracks, and refuses a pattern that needs to."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return None


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Errors:
    """In decimals, since 19.99 is no multiple of 0.01 as a float."""
    if not validator.is_type(value, "number"):
        return
    if value in (math.inf, -math.inf) or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(validator: Any, wanted: bool, value: Any, _: Any) -> Errors:
    if wanted and isinstance(value, list) and len({json.dumps(each, sort_keys=True) for each in value}) < len(value):
        yield ValidationError("an item comes twice")


def _plainest(errors: Iterable[ValidationError]) -> ValidationError | None:
    """The error to show. Of a union's branches, it is from the one that the value follows furthest, if there is one."""
    error = max(errors, key=relevance, default=None)
    if error is None or not error.context:
        return error
    branches: dict[object, list[ValidationError]] = {}
    for inner in error.context:
        branches.setdefault(next(iter(inner.relative_schema_path), None), []).append(inner)
    furthest = max(map(_reach, branches.values()))
    nearest = [branch for branch in branches.values() if _reach(branch) == furthest]
    return _plainest(nearest[0]) if len(nearest) == 1 else error


def _reach(errors: list[ValidationError]) -> tuple[int, bool]:
    """How deep the value gets before its first error, and whether it has the right type there."""
    return min((len(error.relative_path), error.validator != "type") for error in errors)
