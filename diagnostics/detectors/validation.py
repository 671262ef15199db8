"""JSON against a schema. Some of jsonschema's keywords are replaced, where it errs or can take for ever."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema
import referencing.exceptions
from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokenglass.configs import one_line
from tokenglass.engine.text.literals import loaded

Errors = Iterator[jsonschema.ValidationError]


def _multiple(validator: Any, step: float, value: Any, _: Any) -> Errors:
    """In decimals, since 19.99 is no multiple of 0.01 as a float."""
    if validator.is_type(value, "number") and (
        value in (math.inf, -math.inf) or Fraction(str(value)) % Fraction(str(step))
    ):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, _: Any) -> Errors:
    """pydantic's engine never backtracks. A pattern that needs to is not checked."""
    with suppress(SchemaError):
        if isinstance(value, str) and not SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(
            value
        ):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _unique(validator: Any, wanted: bool, value: Any, _: Any) -> Errors:
    if wanted and isinstance(value, list) and len({json.dumps(each, sort_keys=True) for each in value}) < len(value):
        yield jsonschema.ValidationError("an item comes twice")


@cache
def _validator(draft: Any) -> Any:
    def kind(validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        if not (value is None and schema.get("nullable")):  # OpenAPI's
            yield from draft.VALIDATORS["type"](validator, wanted, value, schema)

    own = {"multipleOf": _multiple, "pattern": _pattern, "uniqueItems": _unique, "type": kind}
    return jsonschema.validators.extend(draft, own)  # type: ignore[no-untyped-call]


def misfit(text: str, schema: dict[str, Any]) -> str | None:
    """What is wrong with this JSON, as the rest of a sentence."""
    try:
        value = loaded(text)
    except ValueError as error:
        return f"is not JSON: {error}"
    validator = _validator(jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator))
    # Where a $ref leads nowhere or to no schema, nothing can be said. An empty registry fetches none.
    with suppress(referencing.exceptions.Unresolvable, AttributeError, TypeError, re.error, RecursionError):
        if worst := jsonschema.exceptions.best_match(
            validator(schema, registry=referencing.Registry()).iter_errors(value)
        ):
            return f"does not fit the schema at {one_line(worst.json_path, 60)}: {one_line(worst.message, 160)}"
    return None
