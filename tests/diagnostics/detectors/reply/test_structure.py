"""Faults in tool calls, reasoning and JSON, and loops with no period. The samples are model-written."""

import json
import random

import pytest

from support import cli
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.saved_exchange import read_request, read_response, scan_response
from tokenglass.engine import Message, Request, Settings

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
CALL = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'


def asked(text="Weather in Oslo?", **values):
    return Request([Message("user", text)], Settings(**values))


WITH_TOOLS = asked(tools=json.dumps(TOOLS))
WITH_SCHEMA = asked(json_schema=json.dumps(CITY))
MARKED = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"Let me check.<tool_call>{CALL}",
    f"[TOOL_CALLS][{CALL}]",
    '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}',
    '<|python_tag|>{"name": "get_weather", "parameters": {"city": "Oslo"}}',
    "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
    '<minimax:tool_call>\n<invoke name="get_weather">\n<parameter name="city">Oslo</parameter>\n</invoke>',
    '<｜DSML｜invoke name="get_weather">\n<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>',
    '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{"city": "Oslo"}<｜tool▁call▁end｜>',
    '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    "call:get_weather{city:Oslo}",
    f"I'll fix the parser in `a.py`<tool_call>{CALL}</tool_call>",
    '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}',
    '<|tool_call_start|>[get_weather(city="Oslo")]<|tool_call_end|>',
    '<function=get_weather>{"city": "Oslo"}</function>',
    "Oslo\n</parameter>\n</function>\n</tool_call>",
]
UNMARKED = [
    CALL,
    f"I will look.\n\n```json\n{CALL}\n```",
    '{"type": "function", "function": {"name": "get_weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}}',
    '{"arguments": {"city": "Oslo"}, "name": "get_weather"}',
    'get_weather{"city": "Oslo"}',
    '[get_weather(city="Oslo")]',
    f"I'll update the template.\n{CALL}",
    'One moment. functions.get_weather:0 {"city": "Oslo"}',
    "<get_weather><city>Oslo</city></get_weather>",
    'Action: get_weather\nAction Input: {"city": "Oslo"}',
    '```tool_code\nprint(get_weather(city="Oslo"))\n```',
    f"<think>I should call it. <tool_call>{CALL}</tool_call></think>",
]
REASONING = [
    "They want a sum. Seven and five.\n</think>\n\nIt is 12.",
    "<think>A sum.</think>Wait, let me check again.</think>It is 12.",
    "Sure.\n<think>\nThey want a sum.\n</think>\nIt is 12.",
    "they want a sum</think>it is 12",
    "A sum.[/THINK]It is 12.",
    "analysisUser wants a sum. Easy.assistantfinalIt is 12.",
    "thought\nThe user wants a sum.<channel|>It is 12.",
]
HEALTHY = [
    "Qwen writes a call between <tool_call> and </tool_call>, and the server takes it from there.",
    f"A call looks like this:\n\n<tool_call>\n{CALL}\n</tool_call>\n\nThe parser then lifts it out of the text.",
    f"Here is a test fixture. It goes in the file that the other tests read, and each of its lines is one reply that the server has to take apart again.\n\n```\n<tool_call>{CALL}</tool_call>\n```\n\nRun it with pytest.",  # noqa: E501
    "You could use get_weather(city) for that, if you tell me the city.",
    "It is 4 °C in Oslo, according to get_weather.",
    "Models such as R1 close their reasoning with </think>, and then answer.",
    "Write <think>steps</think>answer, or <get_weather>\n<form action='/'></form></get_weather>.",
    "Split the reply on `</think>` and keep what follows.",
    "The reasoning block ends at the tag below:\n</think>\nEverything after it is shown.",
    "<think>Seven and five.</think>It is 12.",
    "Reasoning is wrapped in <think> and </think> XML elements.",
    "Everything after </think> I treat as the answer. Remove the text between <think> and </think>!",
    "The two are:\n\n1. <think>\n2. </think>\n\n| Opens | Closes |\n|---|---|\n| <think> | </think> |",
    "模型会把推理过程放在<think>和</think>之间。**</think>** closes it.",
    'Try:\n```python\ndef get_weather(city): ...\nget_weather(city="Oslo")\n```',
    "get_weather(city=...) gives the forecast. Shall I use it?",
    '{"name": "Sunday opening", "arguments": {"for": ["families"], "against": ["cost"]}}',
    "Heads, Tails, Tails, Heads, Tails, Heads, Heads, Heads, Tails, Heads, Tails, Tails, Tails, Heads, Tails, Heads, Heads, Tails, Tails, Heads, Heads, Heads, Tails, Tails, Heads, Tails, Tails",  # noqa: E501
]


def kinds(text, request=None):
    return [finding.kind for finding in scan_text(text, request=request)]


@pytest.mark.parametrize("text", MARKED)
def test_a_marked_call_in_the_text_leaks_with_or_without_the_request(text):
    assert kinds(text) == kinds(text, WITH_TOOLS) == ["tool_call_leak"]


@pytest.mark.parametrize("text", UNMARKED)
def test_an_unmarked_call_leaks_only_if_that_tool_was_offered(text):
    assert (kinds(text, WITH_TOOLS), kinds(text)) == (["tool_call_leak"], [])


@pytest.mark.parametrize("text", REASONING)
def test_reasoning_in_the_answer(text):
    assert kinds(text) == ["reasoning_leak"]


@pytest.mark.parametrize("text", HEALTHY)
def test_what_discusses_or_resembles_them_is_healthy(text):
    assert kinds(text) == kinds(text, WITH_TOOLS) == []


def test_markers_that_the_prompt_asked_for_are_no_leak():
    assert kinds(MARKED[0], asked("Call tools by writing <tool_call> and JSON.")) == []
    assert kinds("Hm.\n</thinking>\nIt is 12.", asked("Reason between <thinking> and </thinking>.")) == []


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        ('{"city": "Oslo", "days": 2}', None),
        ('<think>Hm.</think>\n{"city": "Oslo"}', None),
        ('```json\n{"city": "Oslo"}\n```', "is not JSON"),
        ('{"city": "Oslo"} Hope that helps!', "Extra data"),
        ('{"city": "Oslo", "days": NaN}', "NaN"),
        ('{"days": 2}', "'city' is a required"),
        ('{"city": "Oslo", "days": "2"}', "$.days"),
    ],
)
def test_an_answer_against_its_schema(text, seen):
    found = [(each.kind, seen in each.message) for each in scan_text(text, request=WITH_SCHEMA)]
    assert found == ([("schema_violation", True)] if seen else [])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, "19.99", "1e999"),
        (
            {"pattern": r"^([a-z]+\s?)*$"},
            '"the fox"',
            '"the quick brown fox jumps over the lazy dog and runs far away."',
        ),
        ({"uniqueItems": True}, '[{"a": 1}, {"a": 2}]', '[{"a": 1, "b": 2}, {"b": 2, "a": 1}]'),
        ({"type": "string", "nullable": True}, "null", "1"),
    ],
)
def test_keywords_that_need_care(schema, good, bad):
    request = asked(json_schema=json.dumps(schema))
    assert (kinds(good, request), kinds(bad, request)) == ([], ["schema_violation"])


def response(content=None, calls=(), finish="stop", **more):
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = {"role": "assistant", "content": content, "tool_calls": listed, **more}
    return json.dumps({"choices": [{"message": message, "finish_reason": finish}]})


@pytest.mark.parametrize(
    ("saved", "kind", "seen"),
    [
        (response(calls=[("get_weather", '{"city": "Oslo"}')]), None, ""),
        (response(calls=[("get_weather", {"city": "Oslo"})]), None, ""),
        (response(calls=[("get_weather", '{"city": "Os')], finish="length"), None, ""),
        (response(calls=[("get_weather", '{"city": "Os')]), "bad_tool_call", "is not JSON"),
        (response(calls=[("weather", "{}")]), "bad_tool_call", "no tool 'weather'"),
        (response(calls=[("get_weather", json.dumps('{"city": "Oslo"}'))]), "bad_tool_call", "encoded twice"),
        (response(calls=[("get_weather", '{"city": 4}')]), "bad_tool_call", "$.city"),
        (response(refusal="I cannot."), None, ""),
        (response([{"type": "text", "text": "Cold."}]), None, ""),
        (response(function_call={"name": "get_weather", "arguments": '{"city": "Oslo"}'}), None, ""),
        (response("Hi", [("", "{}")]), "bad_tool_call", "names no tool"),
        (response("Let me check.", finish="tool_calls"), "bad_tool_call", "with no call"),
        (response(reasoning_content=MARKED[0]), "tool_call_leak", "as text"),
        (response(""), "empty_reply", "is empty"),
        (response(reasoning_content="Hm", finish="length"), "empty_reply", "no content"),
        (response("<think>Hm.</think>Cold."), "reasoning_leak", "<think>"),
    ],
)
def test_a_saved_response(saved, kind, seen):
    findings = scan_response(read_response(saved), WITH_TOOLS)
    findings = [finding for finding in findings if finding.kind != "protocol_violation"]  # they have their own tests
    expected = [(kind, True)] if kind else []
    assert [(finding.kind, seen in finding.message) for finding in findings] == expected


def test_a_required_call_that_did_not_come():
    assert kinds("Hello!", asked(tools=json.dumps(TOOLS), tool_choice="required")) == ["ignored_setting"]


@pytest.mark.parametrize("seed", range(5))
def test_loops_with_no_period(seed):
    rng = random.Random(seed)
    words = "".join(rng.choice(["the", "The", "same", "SAME"]) + rng.choice([" ", ", ", "  ", "-"]) for _ in range(50))
    blank = "".join(rng.choices(" \n\t", k=300))
    assert kinds(f"It comes to {words}") == kinds('{"a": 1, "b":' + blank) == ["repetition"]


def test_replies_shaped_like_public_reports(shared_data, tmp_path):
    for sample in map(json.loads, (shared_data / "reports.jsonl").read_bytes().splitlines()):
        file = tmp_path / "request.json"
        file.write_text(json.dumps(sample.get("request")))
        found = kinds(sample["text"], read_request(file) if "request" in sample else None)
        expected = [] if sample["kind"] == "healthy" else [sample["kind"]]
        assert found == expected, sample["text"]


def test_scan_takes_the_request(tmp_path):
    file = tmp_path / "request.json"
    file.write_text("\ufeff" + json.dumps({"messages": [], "tools": TOOLS}), encoding="utf-8")
    result = cli("scan", "-", "--request", file, "--json", stdin=CALL)
    assert (result.returncode, [each["kind"] for each in result.json["findings"]]) == (1, ["tool_call_leak"])
    file.write_text(json.dumps({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}))
    assert cli("scan", "-", "--request", file, stdin='{"city": "Oslo", "content": "x"}').returncode == 0
    file.write_text("[1]")
    refused = cli("scan", "-", "--request", file, stdin=CALL)
    assert (refused.returncode, "must hold the body of a request" in refused.stderr) == (2, True)
