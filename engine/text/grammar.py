"""The grammar of a constrained reply, in llguidance's Lark: any reasoning, and then the answer or the calls.

One grammar spans the whole reply. For a JSON schema, under a template whose model may reason, it is in outline

    start: ("<think>" rule1 /[ \\n]{1,4}/?)? (rule0)
    rule0: %json {"type": "object", ...}
    rule1[suffix="</think>"]: /(?s:.*)/

The methods of `Grammar` return Lark expressions, and add to its rules where an expression needs one.
"""

import json
import re
from typing import Any, NamedTuple

from tokenglass.configs import Settings
from tokenglass.engine import structured
from tokenglass.engine.markers import CallMarkers, Framing, any_literal, pieces
from tokenglass.engine.text.call_patterns import PLACEHOLDER
from tokenglass.engine.text.calls import SHORT_ID_PATTERN
from tokenglass.engine.text.schema_types import json_types, resolve_references

_NOTHING = '""'
_SOME_SPACE = r"/[ \n]{1,4}/?"
_ANY_TEXT = r"/(?s:.*)/"
_FREE_PLACEHOLDERS = {"{id}": f"/{SHORT_ID_PATTERN}/", "{any}": "/[0-9]{1,3}/"}  # the model chooses their text

# A weak model can write whitespace for ever. The bound is on each gap, and leaves room for indentation.
_ANSWER_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,24}"}
# What llguidance cannot enforce of a tool's schema is left out, and a call that breaks it becomes a finding.
_ARGUMENT_OPTIONS = _ANSWER_OPTIONS | {"lenient": True, "coerce_one_of": True}


class _Punctuation(NamedTuple):
    """What stands around and between the arguments of a call."""

    start: str
    separator: str
    end: str


_PUNCTUATION = {
    "python": _Punctuation("(", ", ", ")"),
    "gemma": _Punctuation("{", ",", "}"),
    "tags": _Punctuation("", "", ""),
}


class Grammar:
    """Builds one grammar. `controls` has the id of each control token by its text, since Lark must name them by id."""

    def __init__(self, controls: dict[str, int], end_tokens: set[int]) -> None:
        self._controls = controls
        self._end_tokens = end_tokens
        self._control_pattern = re.compile(f"({any_literal(controls)})")
        self._rules: list[str] = []

    def reply(self, settings: Settings, framing: Framing, opened: str, openers: list[str]) -> str:
        """The whole grammar of a reply.

        `opened` is the marker with which the prompt began the reasoning. If it is empty, the model may begin with one
        of `openers`. For `settings.grammar`, the caller must supply the user's grammar under the name `answer`.
        """
        answers = self._answers(settings, framing)
        reasoning = self._reasoning(framing, opened, openers)
        return "\n".join([f"start: {reasoning} {_one_of(answers)}", *self._rules])

    def _reasoning(self, framing: Framing, opened: str, openers: list[str]) -> str:
        """Reasoning up to its end marker, which is optional unless the prompt has begun it."""
        if opened:
            return _one_of([f"{_NOTHING} {self._until(framing.ends[opened])} {_SOME_SPACE}"])
        if not openers:
            return ""
        blocks = [f"{self._marker(start)} {self._until(framing.ends[start])} {_SOME_SPACE}" for start in openers]
        return f"{_one_of(blocks)}?"

    def _answers(self, settings: Settings, framing: Framing) -> list[str]:
        """What may follow the reasoning: an answer of the wanted shape, calls, or either."""
        answers = []
        optional_lead = f"({self._marker(framing.lead)})?"
        if not structured.must_call(settings):
            if settings.grammar:
                body = "@answer"
            else:
                body = self._json(json.loads(settings.json_schema or "{}"), _ANSWER_OPTIONS)
            answers.append(f"{optional_lead} {body} ({self._marker(framing.tail, ends_reply=True)})?")
        if framing.calling and not settings.grammar:
            # Where calls begin by closing the answer, an empty answer may have been opened before them.
            closes_answer = framing.tail and framing.calling.firsts[0].startswith(pieces(framing.tail)[0])
            lead = optional_lead if closes_answer else ""
            answers.append(f"{lead} {self._calls(framing.calling, settings)}")
        return answers

    # Tool calls

    def _calls(self, calling: CallMarkers, settings: Settings) -> str:
        """One or more calls of any tools, or exactly one call if --tool-choice names its tool."""
        tool_is_named = settings.tool_choice not in structured.CHOICES
        bodies = {}
        for name, function in structured.functions(settings).items():
            if not tool_is_named or name == settings.tool_choice:
                bodies[name] = self._rule(self._body(calling, function))

        first = self._one_call(calling.firsts[0].lstrip(), bodies)
        further = ""
        if calling.nexts and not tool_is_named:
            further = f"{self._one_call(calling.nexts[0], bodies)}*"
        last = self._marker(calling.last.rstrip(), ends_reply=True)
        return f"{_SOME_SPACE} {first} {further} {last}"

    def _one_call(self, marker: str, bodies: dict[str, str]) -> str:
        """This marker and then the body of any one tool. `bodies` has each tool's rule by the tool's name."""
        return _one_of([f"{self._marker(marker, name=name)} {body}" for name, body in bodies.items()])

    def _body(self, calling: CallMarkers, function: dict[str, Any]) -> str:
        """The body of a call of this tool."""
        schema = function["parameters"]
        combines_schemas = any(keyword in schema for keyword in ("allOf", "anyOf", "oneOf"))
        if not combines_schemas:
            schema = {"additionalProperties": False} | schema

        if calling.syntax == "json":
            return self._json(schema, _ARGUMENT_OPTIONS)
        if calling.syntax == "object":
            return self._json(_call_object_schema(calling, function["name"], schema), _ARGUMENT_OPTIONS, root=schema)
        return self._argument_list(calling, schema)

    def _argument_list(self, calling: CallMarkers, schema: dict[str, Any]) -> str:
        """The arguments one by one, in the schema's order, of which any optional one may be left out.

        The rules are built from the last argument back. Each argument gets two for the list from there on: one for
        when nothing has been written yet, and one for after another argument, which needs a separator.
        """
        punctuation = _PUNCTUATION[calling.syntax]
        as_first = _NOTHING
        after_another = _NOTHING
        for key, argument_schema in reversed(schema["properties"].items()):
            argument = self._argument(calling, key, argument_schema, root=schema)
            with_argument = self._rule(f"{argument} {after_another}")
            with_separator = f"{self._marker(punctuation.separator)} {with_argument}"
            if key in schema.get("required", ()):
                as_first = self._rule(with_argument)
                after_another = self._rule(with_separator)
            else:
                as_first = self._rule(f"{with_argument} | {as_first}")
                after_another = self._rule(f"{with_separator} | {after_another}")
        return f"{self._marker(punctuation.start)} {as_first} {self._marker(punctuation.end)}"

    def _argument(self, calling: CallMarkers, key: str, schema: Any, root: dict[str, Any]) -> str:
        """One argument with its key. Its value is JSON, except for a string in Gemma's syntax or in tags."""
        resolved = resolve_references(schema, root)
        types = json_types(resolved)
        if types == {"string"} and calling.syntax != "python":
            return self._bare_string_argument(calling, key, resolved)

        if calling.syntax == "python":
            opening = "{key}="
            closing = ""
        elif calling.syntax == "gemma":
            opening = "{key}:"
            closing = ""
        else:
            opening, closing = calling.other
        type_name = min(types, default="object").replace("integer", "number")
        value = self._json(schema, _ARGUMENT_OPTIONS, root)
        return f"{self._marker(opening, key=key, any=type_name)} {value} {self._marker(closing, key=key)}"

    def _bare_string_argument(self, calling: CallMarkers, key: str, schema: dict[str, Any]) -> str:
        """An argument whose value stands between two markers, without quotes or escapes."""
        opening, closing = ('{key}:<|"|>', '<|"|>') if calling.syntax == "gemma" else calling.string
        start = self._marker(opening, key=key)
        closing = closing.replace("{key}", key)

        choices = schema.get("enum")
        if not choices and "const" in schema:
            choices = [schema["const"]]
        if choices:
            return f"{start} {_one_of([json.dumps(choice) for choice in choices])} {self._marker(closing)}"
        return f"{start} {self._until(closing, _bare_string(schema))}"

    # Lark

    def _rule(self, body: str, attribute: str = "") -> str:
        """Add a rule, and return its name."""
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _marker(self, marker: str, *, ends_reply: bool = False, **values: str) -> str:
        """Exactly this marker, with `values` for its placeholders.

        One that `ends_reply` stops before the token that ends the turn.
        """
        terms = []
        for segment in self._control_pattern.split(marker):
            token = self._controls.get(segment)
            if token is None:
                terms += _text_terms(segment, values)
            elif ends_reply and token in self._end_tokens:
                break
            else:
                terms.append(f"<[{token}]>")
        return " ".join(terms) or _NOTHING

    def _until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Text that matches this regular expression, and then the marker `end`.

        No text can run past a control token. But where the marker begins as plain text, a suffix must stop it.
        """
        plain_start = self._control_pattern.split(end)[0]
        if not plain_start.strip():
            return f"{text} {self._marker(end)}"
        rule = self._rule(text, attribute=f"[suffix={json.dumps(plain_start, ensure_ascii=False)}]")
        return f"{rule} {self._marker(end.removeprefix(plain_start))}"

    def _json(self, schema: Any, options: dict[str, Any], root: dict[str, Any] | None = None) -> str:
        """JSON that follows this schema. If the schema was cut out of `root`, its references lead into that."""
        if not isinstance(schema, dict):
            schema = {}
        local_reference = '"$ref": "#'
        if root and local_reference in json.dumps(schema):
            with_root = json.dumps(schema | {"$defs": {"root": root}})
            schema = json.loads(with_root.replace(local_reference, f"{local_reference}/$defs/root"))
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def _one_of(alternatives: list[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _text_terms(text: str, values: dict[str, str]) -> list[str]:
    """The terms for a stretch of a marker that has no control token. `values` fills its placeholders."""
    terms = []
    for unit in PLACEHOLDER.split(text):
        if PLACEHOLDER.fullmatch(unit):
            unit = values.get(unit.strip("{}"), unit)
        if unit in _FREE_PLACEHOLDERS:
            terms.append(_FREE_PLACEHOLDERS[unit])
        elif unit:
            terms.append(json.dumps(unit, ensure_ascii=False))
    return terms


def _call_object_schema(calling: CallMarkers, name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """The schema of a call that is one JSON object, with the tool's name in it."""
    name_key, arguments_key = calling.keys
    fields = {name_key: {"const": name}, arguments_key: parameters} if name_key else {name: parameters}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _bare_string(schema: dict[str, Any]) -> str:
    """The regular expression for a string without quotes: the schema's pattern, or else its bounds on the length."""
    pattern = schema.get("pattern")
    if not pattern:
        shortest = schema.get("minLength", 0)
        longest = schema.get("maxLength", "")
        return f"/(?s:.{{{shortest},{longest}}})/"

    # A schema's pattern may match anywhere in the string unless it is anchored, and Lark's must match all of it.
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    unanchored = pattern.removeprefix("^").removesuffix("$")
    return f"/{before}(?:{_escape_slashes(unanchored)}){after}/"


def _escape_slashes(pattern: str) -> str:
    """Escape each slash that is not escaped yet, since a slash would end the expression in Lark."""
    return re.sub(r"(\\.)|/", lambda match: match[1] or r"\/", pattern)
