"""The grammar of a constrained reply, in llguidance's Lark: any reasoning, then the answer or the calls."""

import json
import re
from typing import Any

from tokenglass.configs import Settings
from tokenglass.engine import structured
from tokenglass.engine.markers import Calling, Framing, pieces
from tokenglass.engine.text.calls import PLACE
from tokenglass.engine.text.literals import followed, kinds

# A weak model can write whitespace for ever. The bound is on each gap, and leaves room for indentation.
_JSON = {"whitespace_pattern": r"[ ]|\n[ \t]{0,24}"}
_LOOSE = _JSON | {"lenient": True, "coerce_one_of": True}  # what this leaves out of a tool's schema is a finding
_SPACE, _TEXT = r"/[ \n]{1,4}/?", r"/(?s:.*)/"
_PLACES = {"{id}": "/[a-zA-Z0-9]{9}/", "{any}": "/[0-9]{1,3}/"}


def _string(schema: dict[str, Any]) -> str:
    """A string that stands bare in a tag."""
    if pattern := schema.get("pattern"):
        start, end = ("" if held else "(?s:.*)" for held in (pattern.startswith("^"), pattern.endswith("$")))
        inner = re.sub(r"\\.|/", lambda m: m[0] if m[0] != "/" else r"\/", pattern.removeprefix("^").removesuffix("$"))
        return f"/{start}(?:{inner}){end}/"
    return f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"


class Grammar:
    """`controls` are the control tokens by their text, which a grammar must name by id. `enders` end the turn."""

    def __init__(self, controls: dict[str, int], enders: set[int]) -> None:
        self._controls, self._enders, self._rules = controls, enders, list[str]()
        tokens = "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
        self._cuts = re.compile(f"({tokens})")

    def _rule(self, body: str, attribute: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{attribute}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _marker(self, text: str, last: bool = False, **values: str) -> str:
        """The `last` one of a reply stops before the token that ends the turn."""
        found = []
        for part in filter(None, self._cuts.split(text)):
            if last and self._controls.get(part) in self._enders:
                break
            units = [values.get(unit[1:-1], unit) if PLACE.fullmatch(unit) else unit for unit in PLACE.split(part)]
            spelt = [_PLACES.get(unit) or json.dumps(unit, ensure_ascii=False) for unit in units if unit]
            found += [f"<[{self._controls[part]}]>"] if part in self._controls else spelt
        return " ".join(found) or '""'

    def _until(self, end: str, text: str = _TEXT) -> str:
        """Such text, and then this marker."""
        plain = self._cuts.split(end)[0]
        if not plain.strip():
            return f"{text} {self._marker(end)}"
        return (
            f"{self._rule(text, f'[suffix={json.dumps(plain, ensure_ascii=False)}]')} {self._marker(end[len(plain) :])}"
        )

    def _json(self, schema: Any, options: dict[str, Any], root: dict[str, Any] | None = None) -> str:
        """A part of `root` takes that along, for its references to lead into."""
        schema = schema if isinstance(schema, dict) else {}
        if root and '"$ref": "#' in json.dumps(schema):
            schema = json.loads(
                json.dumps(schema | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
            )
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _argument(self, calling: Calling, key: str, schema: Any, root: dict[str, Any]) -> str:
        start, end = {"gemma": ('{key}:<|"|>', '<|"|>')}.get(calling.syntax, calling.string)
        plain = followed(schema, root)
        if calling.syntax != "python" and kinds(plain) == {"string"}:
            end, opening = end.replace("{key}", key), self._marker(start, key=key)
            if choices := plain.get("enum") or ([plain["const"]] if "const" in plain else []):
                return f"{opening} ({' | '.join(map(json.dumps, choices))}) {self._marker(end)}"
            return f"{opening} {self._until(end, _string(plain))}"
        start, end = {"gemma": ("{key}:", ""), "python": ("{key}=", "")}.get(calling.syntax, calling.other)
        kind = min(kinds(plain), default="object").replace("integer", "number")
        return (
            f"{self._marker(start, key=key, any=kind)} {self._json(schema, _LOOSE, root)} {self._marker(end, key=key)}"
        )

    def _body(self, calling: Calling, function: dict[str, Any]) -> str:
        schema, (name, arguments) = function["parameters"], calling.keys
        schema = schema if schema.keys() & {"allOf", "anyOf", "oneOf"} else {"additionalProperties": False} | schema
        if calling.syntax == "json":
            return self._json(schema, _LOOSE)
        if calling.syntax == "object":
            fields = {name: {"const": function["name"]}, arguments: schema} if name else {function["name"]: schema}
            whole = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
            return self._json(whole, _LOOSE, schema)
        start, comma, end = {"gemma": "{,}", "python": ("(", ", ", ")")}.get(calling.syntax, ("", "", ""))
        first = rest = '""'  # from the last argument back: what may come as the first one, and after another
        for key, each in reversed(schema["properties"].items()):
            given, optional = self._argument(calling, key, each, schema), key not in schema.get("required", ())
            taken = self._rule(f"{given} {rest}")
            first = self._rule(taken + f" | {first}" * optional)
            rest = self._rule(f"{self._marker(comma)} {taken}" + f" | {rest}" * optional)
        return f"{self._marker(start)} {first} {self._marker(end)}"

    def _calls(self, calling: Calling, settings: Settings) -> str:
        functions = structured.functions(settings)
        named = settings.tool_choice not in structured.CHOICES
        bodies = {
            n: self._rule(self._body(calling, f))
            for n, f in functions.items()
            if not named or n == settings.tool_choice
        }

        def one(marker: str) -> str:
            return "(" + " | ".join(f"{self._marker(marker, name=name)} {body}" for name, body in bodies.items()) + ")"

        more = f"{one(calling.nexts[0])}*" if calling.nexts and not named else ""
        return f"{_SPACE} {one(calling.firsts[0].lstrip())} {more} {self._marker(calling.last.rstrip(), last=True)}"

    def reply(self, settings: Settings, framing: Framing, opened: str, openers: list[str]) -> str:
        """The prompt has `opened` the reasoning with this marker, or else the model may, with one of `openers`."""
        answers, lead = [], f"({self._marker(framing.lead)})?"
        if not structured.must_call(settings):
            body = "@answer" if settings.grammar else self._json(json.loads(settings.json_schema or "{}"), _JSON)
            answers.append(f"{lead} {body} ({self._marker(framing.tail, last=True)})?")
        if framing.calling and not settings.grammar:
            closes = framing.tail and framing.calling.firsts[0].startswith(pieces(framing.tail)[0])  # an empty answer
            answers.append(f"{lead if closes else ''} {self._calls(framing.calling, settings)}")
        thoughts = [
            f"{self._marker('' if opened else start)} {self._until(framing.ends[start])} {_SPACE}"
            for start in ([opened] if opened else openers)
        ]
        thought = f"({' | '.join(thoughts)}){'' if opened else '?'}" if thoughts else ""
        start = f"start: {thought} ({' | '.join(answers)})"
        return "\n".join([start, *self._rules])
