"""Validation ends, agrees with jsonschema, and says what it could not check."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import cli
from support.server import scripted, stream
from tokenglass.diagnostics.bench.scenario import ScenarioTurn
from tokenglass.diagnostics.detectors.reply import validation
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker
from tokenglass.engine import Reply
from tokenglass.engine.events import Token

KINDS = ["row", "column", "card", "list", "tabs", "form"]


def tree_schema(union="anyOf", target="#/$defs/node"):
    """The children come before the key that tells the branches apart, which is the slow order."""
    children = {"type": "array", "items": {"$ref": target}}
    nodes = [{"type": "object", "properties": {"children": children, "type": {"const": kind}}} for kind in KINDS]
    node = {union: [*nodes, {"type": "string"}]}
    if target == "#":
        return node | {"$schema": "http://json-schema.org/draft-07/schema#"}
    return {"$defs": {"node": node}, "$ref": target}


def tree(depth, leaf="leaf"):
    for level in range(depth):
        leaf = {"type": KINDS[level % 6], "children": [leaf]}
    return json.dumps(leaf)


def checked(text, schema):
    schemas = SchemaChecker()
    return schemas.misfit(text, schema), schemas.unchecked


@pytest.mark.parametrize("schema", [tree_schema(), tree_schema("oneOf"), tree_schema(target="#")])
def test_a_deep_recursive_union_is_checked_to_its_end(schema):
    assert checked(tree(20), schema) == (None, [])
    wrong, unchecked = checked(tree(3, leaf=7), schema)
    assert wrong.startswith("does not fit the schema at $.children[0].children[0].children[0]: 7 ") and not unchecked
    assert checked(tree(20, leaf=7), schema)[0]


def test_the_shared_recursive_schema_hangs_no_command(shared_data):
    with scripted(stream(tree(20), prompt_tokens=20)) as server:
        found = cli("run", "--url", server.url, "-jf", shared_data / "recursive-schema.json", "--json", "Go").json
    assert (found["findings"], found["notices"]) == ([], [])
    assert cli("trace", "list", "--json").json[0]["findings"] == []


def test_what_remembering_cannot_shorten_is_stopped_and_named(monkeypatch):
    monkeypatch.setattr(validation, "SECONDS_LIMIT", 0.05)
    twice = {"allOf": [{"items": {"$dynamicRef": "#node"}}] * 2, "$dynamicAnchor": "node"}
    wrong, (sentence,) = checked("[" * 40 + "]" * 40, twice)
    assert wrong is None and "stopped after 0.05 s" in sentence


@pytest.mark.parametrize("rest", [{}, {"additionalProperties": False}, {"unevaluatedProperties": False}])
def test_no_pattern_backtracks(rest):
    schema = {"patternProperties": {"^(a+)+$": {"type": "string"}}, **rest}
    wrong, unchecked = checked(json.dumps({"a" * 60 + "!": 1}), schema)
    assert (bool(wrong), bool(unchecked)) == ("additionalProperties" in rest, "unevaluatedProperties" in rest)
    assert checked('{"aa": 1}', schema)[0].startswith("does not fit the schema at $.aa")


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/$defs/gone"}, "leads to no schema"),
        ({"$ref": "#"}, "leads to itself"),
        ({"$ref": "#/components/x", "components": {"x": {"type": "str"}}}, "is not valid"),
        ({"pattern": "^(?!a)"}, "needs backtracking"),
        ({"not": {"pattern": "^(?!a)"}}, "needs backtracking"),  # where skipping the pattern would make a fault
    ],
)
def test_what_cannot_be_checked_is_named_and_is_no_fault(schema, reason):
    wrong, (sentence,) = checked('"a"', schema)
    assert wrong is None and reason in sentence


def test_a_skipped_pattern_hides_no_other_fault():
    properties = {"a": {"pattern": "^(?!a)"}, "b": {"oneOf": [{"type": "integer"}]}}
    wrong, unchecked = checked('{"a": "x", "b": 1}', {"properties": properties, "required": ["z"]})
    assert "'z' is a required property" in wrong and len(unchecked) == 1


def test_run_says_what_was_not_checked():
    with scripted(stream('"a"')) as server:
        result = cli("run", "--url", server.url, "-j", '{"$ref": "#/$defs/gone"}', "Go")
    assert "note: The answer was not fully checked against its schema" in result.stderr


NAMES = st.sampled_from(["a", "b", "ab"])
VALUES = st.recursive(
    st.sampled_from([None, 1, "a"]), lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner)
)
LEAVES = st.sampled_from([True, False, {"type": "string"}, {"type": "object"}, {"items": {"$ref": "#"}}])
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(["anyOf", "oneOf", "allOf"], st.lists(inner, min_size=1, max_size=2)),
            **dict.fromkeys(["not", "items", "additionalProperties"], inner),
            **dict.fromkeys(["properties", "patternProperties"], st.dictionaries(NAMES, inner, max_size=2)),
        },
    ),
    max_leaves=6,
)


@given(SCHEMAS, VALUES)
def test_it_agrees_with_jsonschema(schema, value):
    schema = {"allOf": [schema]}
    wrong, unchecked = checked(json.dumps(value), schema)
    assert (wrong is None, unchecked) == (jsonschema.Draft202012Validator(schema).is_valid(value), [])


def test_a_scenario_does_not_pass_a_schema_that_it_could_not_check():
    reply = Reply()
    reply.add(Token(None, None, "", '"b"', 0))
    assert ScenarioTurn(prompt="Go", expect_schema={"pattern": "^b"}).unmet_expectation(reply) is None
    assert "not fully checked" in ScenarioTurn(prompt="Go", expect_schema={"pattern": "^(?!a)"}).unmet_expectation(
        reply
    )
