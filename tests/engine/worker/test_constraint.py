"""Schemas, grammars and required calls, on the starter and on tiny models whose every token is a wrong one."""

import json
import math
import re
from pathlib import Path

import jsonschema
import pytest

from support import cli
from support import tiny as generated
from support.calling import TOOLS, assert_a_forced_call
from support.schemas import SCHEMAS
from support.templates import model_for
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import load
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.engine import Engine, InputError, Message, Request
from tokenglass.engine.text.parser import split

FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}


@pytest.fixture(scope="module")
def worker():
    with Engine(threads=1, context=8192, seed=1, max_tokens=200) as engine:
        yield engine


def recorded(engine, text, prefix="", **values):
    return record(engine, Recording(request=Request([Message("user", text)], engine.settings.changed(values), prefix)))


@pytest.mark.parametrize("seed", range(len(SCHEMAS)))
@pytest.mark.slow
def test_the_starter_fits_a_schema(seed, engine):
    reply = engine.chat("Describe a bird, as JSON.", json_schema=json.dumps(SCHEMAS[seed]), seed=seed, max_tokens=48)
    assert reply.finish_reason in ("stop", "length")
    assert reply.finish_reason == "length" or jsonschema.Draft202012Validator(SCHEMAS[seed]).is_valid(
        json.loads(reply.text)
    )


@pytest.mark.parametrize("values", [{"top_k": 1}, {"top_k": 0, "repeat_penalty": 1.3}, {"ignore_eos": True}])
def test_the_mask_comes_before_the_shortlist_and_is_reported(values, worker, tiny):
    reply = recorded(worker, "Hi", model=tiny(), json_schema=json.dumps(FLAG), **values)
    assert (set(json.loads(reply.text)), reply.finish_reason, reply.findings) == ({"on"}, "stop", [])
    first = reply.tokens[0]
    assert (first.allowed, first.masked) == (1, pytest.approx(1 - math.exp(first.logprob), abs=1e-4))
    assert {each.fate for each in first.top if each.id != first.id} == {"grammar"}
    trace = load(reply.trace)
    assert trace.tokens == reply.tokens
    assert replay(worker, trace).identical


def test_whitespace_is_bounded(worker, tiny):
    spaces = [f"{ord(char)}+100" for char in " \n\t"]
    reply = worker.chat("Hi", model=tiny(), json_schema=json.dumps(FLAG), logit_bias=spaces)
    assert reply.finish_reason == "stop" and 0 < max(map(len, re.findall(r"\s+", reply.text))) <= 26


def test_drafted_tokens_obey_the_grammar(engine):
    text = "one two three four five six seven eight nine ten eleven twelve"
    wanted = text.replace("ten", "cat")
    reply = engine.chat(f"Repeat: {text}\n{text}", grammar=f'root ::= "{wanted}"', max_tokens=40)
    assert reply.text == wanted and 0 < reply.done.accepted < reply.done.drafted


@pytest.mark.parametrize("grammar", ['root ::= ("yes" | "no") [0-9]{2}', 'start: ("yes" | "no") /[0-9]{2}/'])
def test_a_grammar_file_in_gbnf_or_lark(grammar, worker, tiny, tmp_path):
    (tmp_path / "g").write_bytes(f"\ufeff{grammar}\r\n".encode())
    assert re.fullmatch(r"(yes|no)\d\d", worker.chat("Hi", model=tiny(), grammar=str(tmp_path / "g")).text)


def test_a_continued_reply_goes_on_within_the_schema(worker, tiny):
    values = {"model": tiny(), "json_schema": json.dumps(FLAG)}
    assert json.loads(recorded(worker, "Hi", '{"on": t', **values).text) == {"on": True}
    with pytest.raises(InputError, match="does not follow the schema"):
        recorded(worker, "Hi", "Sure", **values)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"json_schema": '{"type": "integer", "minimum": 5, "maximum": 2}'}, "(?i)unsatisfiable.*minimum"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"json_schema": '{"$ref": "other.json"}'}, "other.json"),
        ({"json_schema": '{"type": "text"}'}, r"at \$.type"),
        ({"json_schema": '{"type": '}, "valid JSON"),
        ({"json_schema": "absent.json"}, "cannot read absent.json"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'root ::= "a"', "json_schema": "{}"}, "cannot go with"),
        ({"tool_choice": "required"}, "needs --tools"),
        ({"tool_choice": "go", "tools": TOOLS}, "one of set_lamp, stop"),
        ({"tools": '[{"name": "a"}, {"name": "a"}]'}, "two tools named a"),
    ],
)
def test_what_cannot_be_met_is_refused_by_name(values, cause, worker, tiny):
    with pytest.raises(InputError, match=cause) as caught:
        worker.chat("Hi", model=tiny(), **values)
    assert "\n" not in str(caught.value)


def test_the_schema_waits_for_the_reasoning(worker, tiny):
    model = tiny(template=generated.CHATML.replace("assistant\n{%", "assistant\n<think>\n{%"))
    letters = [f"{token}+30" for token in range(ord("a"), ord("z"))]
    reply = recorded(worker, "Hi", model=model, json_schema=json.dumps(FLAG), reasoning_budget=6, logit_bias=letters)
    thought, answer, _ = split(reply.parts)
    assert (len(thought), thought.isalpha(), set(json.loads(answer)), reply.findings) == (6, True, {"on"}, [])


@pytest.mark.parametrize("kind", ["Qwen2.5", "Qwen3.5", "gpt-oss", "gemma-4", "LFM2.5-8B", "Devstral", "Cohere2", "K3"])
def test_a_required_call_is_valid_in_each_kind_of_format(kind, templates, worker, tmp_path):
    """tests/zoo does this for every template."""
    source = next(source for name, source in templates.items() if kind in name)
    assert_a_forced_call(worker, model_for(source, tmp_path / "m.gguf"))


@pytest.mark.parametrize("kind", ["Qwen2.5", "Qwen3-Coder", "gemma-4"])
def test_a_tools_references_and_string_limits_hold(kind, templates, worker, tmp_path):
    fields = {"zip": {"$ref": "#/$defs/zip"}, "short": {"type": "string", "maxLength": 3, "description": None}}
    fields |= {"on": {"type": "boolean"}, "same": {"$ref": "#/$defs/all/properties/on"}}
    shared = {"zip": {"type": "string", "pattern": "^[1-9]{5}$"}, "all": {"properties": fields, "required": [*fields]}}
    tools = json.dumps([{"name": "f", "parameters": {"$ref": "#/$defs/all", "$defs": shared}}])
    model = model_for(next(source for name, source in templates.items() if kind in name), tmp_path / "m.gguf")
    reply = recorded(worker, "Hi", model=model, tools=tools, tool_choice="f", max_tokens=400, thinking="off")
    assert (reply.finish_reason, reply.findings, [*reply.calls[0].values]) == ("tool_calls", [], [*fields])


def test_a_constraint_that_fails_in_mid_reply_keeps_the_reply(tiny):
    dead_end = 'start: "hello " rest\nrest: rest "x"\n'
    result = cli("run", "-m", tiny(), "-t", 1, "--grammar", dead_end, "--save", "--json", "Hi")
    assert (result.returncode, result.json["text"]) == (3, "hello ")
    assert "cannot be enforced" in result.json["error"] == load(Path(result.json["trace"])).error
    assert json.loads(cli("conversations", "export", "--json").stdout)[-1]["content"] == "hello "
