"""Tool calls in every public template: what it renders must parse back, however the stream is cut."""

import json
import re
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenglass.configs import Settings
from tokenglass.engine import Message, structured
from tokenglass.engine.text import template
from tokenglass.engine.text.call_format import write_calls
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import Reasoning, Text, ToolResult, parse, spell, split
from tokenglass.engine.text.reply_markers import derive_framing
from tokenglass.engine.text.tool_conventions import tooling

ROW = {"type": "object", "properties": {"id": {"type": "integer"}, "tag": {"type": "string"}}}
TYPES = {"text": "string", "code": "string", "count": "integer", "ratio": "number", "dry": "boolean"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()} | {"rows": {"type": "array", "items": ROW}}
TOOLS = [
    {"name": "save_note", "parameters": {"properties": PROPERTIES, "required": ["text"]}},
    {"name": "get-time"},
]
SETTINGS = Settings(tools=json.dumps(TOOLS), thinking="off")
NESTED = {"text": "埼玉 🦙 é", "code": "007", "count": -3, "ratio": 0.5, "dry": True, "rows": [{"id": 1, "tag": "42"}]}
AWKWARD = ['say "hi" {a: [1]}, \\n', "two\n  lines\n", "</tool_call> <tool_call>", "<think>x</think>", "", "```"]
AWKWARD += ["[TOOL_CALLS] </parameter> </arg_value> <|end|> a", "<parameter=code>\n1\n</parameter>\n<function=f>"]
# Their templates quote a string without escaping it, so a past call with a quote or a backslash is not what was made.
UNESCAPED = "LFM2.5-8B|LFM2.5-VL"


def framing_of(source):
    return tooling(conventions(source)).framing(derive_framing(conventions(source)), structured.offered(SETTINGS))


def named(templates, part):
    return framing_of(next(source for name, source in templates.items() if part in name))


def rendered(source, *calls):
    """What the template writes for these calls, from the end of the prompt to the token that ends the turn."""
    tools = tooling(conventions(source))
    asked = {"role": "user", "content": "Question"}
    variables = tools.offer(structured.offered(SETTINGS)) | tools.template.switch["off"]
    turn = {"role": "assistant", "content": tools.no_content, "tool_calls": [*map(tools.call_record, calls)]}
    texts = (
        tools.template.probe([asked, each], variables, add_generation_prompt=False).partition("Question")[2]
        for each in (turn, {"role": "assistant", "content": "Answer"})
    )
    text = next(texts)
    before, _, after = next(texts).partition("Answer")
    before = before.rstrip().removesuffix(derive_framing(tools.template).lead.rstrip())
    start = max(
        at for at in range(len(before) + 1) if text.startswith(before[:at]) and not re.search("<[^>]*$", before[:at])
    )
    return text[start:].removesuffix(after if text.endswith(after) else after.removeprefix("<|END_OF_TURN_TOKEN|>"))


def streamed(text, step, framing):
    cuts = (text[at : at + step] for at in range(0, len(text), step))
    return reduce(lambda parts, piece: parse(piece, parts, framing=framing), cuts, ())


def call(values, name="save_note", id="abcdefgh1"):
    return ToolCall(name, json.dumps(values, ensure_ascii=False), id)


@pytest.mark.slow
def test_a_rendered_call_parses_back_at_any_split(templates):
    counts = {"derived": 0, "parallel": 0, "by table": 0}
    for name, source in templates.items():
        tools = tooling(conventions(source))
        framing = framing_of(source)
        if not tools.variable and not tools.shows_calls:
            continue
        assert bool(tools.derived_format) == tools.shows_calls, name
        counts["derived" if tools.derived_format else "by table"] += 1
        counts["parallel"] += tools.shows_parallel_calls
        cases = [[call(NESTED)], [call({}, "get-time")]]
        cases += [[call({"text": text, "count": 1})] for text in AWKWARD[bool(re.search(UNESCAPED, name)) :]]
        if tools.shows_parallel_calls or not tools.derived_format:
            cases.append([call(NESTED), call({}, "get-time", "abcdefgh2"), call({"text": "c"})])
        for calls in cases:
            text = rendered(source, *calls) if tools.derived_format else write_calls(calls, tools.call_format)
            text = text.replace("< |end|>", "<|end|>")  # muse-spark defuses it
            parts = parse(text, framing=framing)
            found = [(each.name, each.values, each.closed) for each in calls_in(parts)]
            assert found == [(each.name, each.values, True) for each in calls], (name, text)
            assert (spell(parts), split(parts).answer) == (text, ""), (name, parts)
            assert streamed(text, 1 if len(calls) > 1 else 5, framing) == parts, name
    assert counts == {"derived": 69, "parallel": 63, "by table": 3}


def test_every_template_shows_an_exchange_or_says_what_it_lacks(templates):
    calls = [call({"text": "FIRST"}, id="call_0123456789"), call({"text": "SECOND"}, id="")]
    chat = [Message("user", "Question"), Message("assistant", [Reasoning("Hm."), Text("REMARK"), *calls])]
    chat += [Message("tool", [ToolResult("ONE", calls[0].id)]), Message("tool", "TWO")]
    for name, source in templates.items():
        if "ASR" in name:  # it shows no text but the system's
            continue
        prompt = template.render(source, chat, settings=SETTINGS)
        notices = " ".join(tooling(conventions(source)).notices(chat, tools_offered=True))
        assert re.search("FIRST.*ONE.*TWO", prompt, re.DOTALL) and re.search("SECOND.*TWO", prompt, re.DOTALL), name
        assert '\\"FIRST' not in prompt, name
        assert ("get-time" in prompt) != ("does not show the tools" in notices), name
        assert ("REMARK" in prompt) != ("without the text" in notices), name


# As the models write them, which is not always as their templates do. Typed out, so as not to come from the code.
@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("gpt-oss", '<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.save_note <|constrain|>json<|message|>{"text":"a"}', ""),  # noqa: E501
        ("gpt-oss", '<|channel|>commentary<|message|>Saving.<|end|><|start|>assistant<|channel|>commentary to=functions.save_note json<|message|>{"text":"a"}', "Saving."),  # noqa: E501
        ("Qwen2.5", 'On it.\n<tool_call>{"arguments": {"text": "a"}, "name": "save_note"}</tool_call>', "On it."),
        ("Qwen2.5", '<tool_call>\n{"name": "save_note", "arguments": {"text": "a"}}\n</tool_call>\nDone.', "Done."),
        ("Qwen2.5", 'In ``` `a`<tool_call>{"name": "save_note", "arguments": {"text": "a"}}', "In ``` `a`"),
        ("Qwen3.5", "<think>x</think>\n<tool_call><function=save_note><parameter=text>a</parameter></function>", ""),
        ("GLM-4.7", "<tool_call>save_note\n<arg_key>text</arg_key>\n<arg_value>a</arg_value>\n</tool_call>", ""),
        ("Llama-3.1-8B-In", '<|python_tag|>{"type": "function", "name": "save_note", "parameters": {"text": "a"}}', ""),
        ("Nemo-Instruct", '[TOOL_CALLS] [{"name": "save_note", "arguments": {"text": "a"}}]', ""),
        ("gemma-4", '<|channel>thought\nHm.<channel|><|tool_call>call:save_note{text:<|"|>a<|"|>}<tool_call|>', ""),
        ("LFM2-8B", "<|tool_call_start|>[save_note(text='\\x61')]<|tool_call_end|>Saving.", "Saving."),
    ],
)  # fmt: skip
def test_a_call_as_the_model_writes_it(name, text, answer, templates):
    parts = streamed(text, 1, named(templates, name))
    assert [(each.name, each.values, each.closed) for each in calls_in(parts)] == [("save_note", {"text": "a"}, True)]
    assert (split(parts).answer.strip(), spell(parts)) == (answer, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Qwen2.5", "A call goes in <tool_call> tags."),
        ("Qwen2.5", 'Like so:\n```\n<tool_call>\n{"name": "save_note", "arguments": {}}\n</tool_call>\n```'),
        ("Qwen2.5", "Calls begin with <tool_call>"),
        ("Qwen2.5", 'So `x = <tool_call>{"name": "f"}` and\n~~~\n<tool_call>{"name": "f"}\n~~~'),
        ("Llama-3.1-8B-In", '{"name": "Ada", "born": 1815}'),
        ("functionary-medium-v3.2", "Hello"),
        ("muse-glimmer", " to=user<|message|>Set it to=5"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(name, text, templates):
    assert not any(isinstance(part, ToolCall) for part in streamed(text, 1, named(templates, name)))


FRAGMENTS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "</parameter>", "\n", " "]
FRAGMENTS += [
    '{"name": "f", ',
    '"arguments": ',
    "{",
    "}",
    '"',
    "[",
    "]",
    "(",
    "x",
    "<think>",
    "</think>",
    "[TOOL_CALLS]",
]
FRAGMENTS += ["[ARGS]", "<|tool_call>call:", '<|"|>', ":", ",", "\\", "<|tool_call_start|>", "=", "1", "`"]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14),
    st.sampled_from(["Qwen2.5", "Qwen3.5", "Devstral", "gemma-4", "LFM2-8B", "Llama-3.2", "Apertus"]),
)
def test_any_text_is_kept_whole_and_parses_alike_in_pieces(templates, fragments, name):
    text = "".join(fragments)
    framing = named(templates, name)
    parts = parse(text, framing=framing)
    assert spell(parts) == text
    assert streamed(text, 2, framing) == parts
