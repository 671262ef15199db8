"""Schemas of many shapes, for the tests and for scripts/constrained.py."""


def record(required=None, **properties):
    """The schema of an object with only these properties. All are required, unless `required` lists fewer."""
    keys = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}


WORD = {"type": "string", "maxLength": 20}
COUNT = {"type": "integer", "minimum": 0, "maximum": 500}
TREE = record(["name"], name=WORD, children={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2})
SCHEMAS = [
    record(name=WORD, wingspan=COUNT, flies={"type": "boolean"}),
    {"type": "object", "properties": {"species": {"type": "string"}}, "required": ["species"]},
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    {"enum": ["埼玉", "owl", 3, None]},
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}, seen={"type": "string", "format": "date"}),
    record(
        ["weight"], weight={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}, note={"type": ["string", "null"]}
    ),
    {"anyOf": [record(kind={"const": "wild"}, count=COUNT), record(kind={"const": "pet"}, name=WORD)]},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"type": "array", "prefixItems": [WORD, COUNT], "items": False, "minItems": 2},
    record(nest=record(eggs={"type": "array", "items": record(size=COUNT), "maxItems": 2})),
]
