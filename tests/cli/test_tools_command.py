"""Calls and results through `run`, the database and a messages file."""

import json

from support import cli
from support.agent import ARGUMENTS, TOOLS, agent
from support.server import DONE, chunk, scripted
from support.templates import model_for
from tokenglass.diagnostics import traces
from tokenglass.engine import Engine, Message, Request, Settings, connect
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import ToolResult


def call(id, arguments=ARGUMENTS):
    return {"id": id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}


def test_a_local_call_is_saved_answered_and_exported(templates, tmp_path):
    model = model_for(templates["Qwen-Qwen2.5-7B-Instruct"], tmp_path / "m.gguf")
    tools = tmp_path / "tools.json"
    tools.write_bytes('\ufeff[{"name": "ping"}]\r\n'.encode())
    first = cli("run", "-m", model, "--tools", tools, "--tool-choice", "ping", "--save", "--json", "Go").json
    (made,) = first["tool_calls"]
    assert (made["function"], first["content"], first["finish_reason"]) == (
        {"name": "ping", "arguments": "{}"},
        "",
        "tool_calls",
    )
    assert "<tool_call>" in first["text"] and first["findings"] == []
    assert "open tool calls 1: ping" in cli("run", "--continue", "--result", "a", "--result", "b").stderr
    tools.unlink()
    second = cli("run", "--continue", "--result", "pong", "-n", 2, "--json").json
    prompt = traces.load(traces.find(second["trace"])).prompt.text
    assert prompt.count('"ping"') == 2 and "<tool_response>\npong" in prompt
    assert json.loads(cli("conversations", "export", "--json").stdout)[1:3] == [
        {"role": "assistant", "content": None, "tool_calls": [made]},
        {"role": "tool", "content": "pong", "tool_call_id": made["id"]},
    ]
    assert "```\nping({})\n```" in cli("conversations", "export").stdout


def test_a_messages_file_comes_through_the_server_and_the_database_without_loss(tmp_path):
    messages = [
        {"role": "user", "content": "Two cities"},
        {"role": "assistant", "content": None, "tool_calls": [call("a"), call("b", '{ "city":"埼玉" }')]},
        {"role": "tool", "content": "Dry", "tool_call_id": "b", "name": "get_weather"},
        {"role": "tool", "content": "", "tool_call_id": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call("c", "{broken")]},
        {"role": "tool", "content": [{"type": "text", "text": t} for t in "xy"], "tool_call_id": "c"},
        {"role": "assistant", "content": "Once more.", "tool_calls": [call("d")]},
        {"role": "tool", "content": "What weather", "tool_call_id": "d"},
    ]
    file = tmp_path / "m.json"
    file.write_text(json.dumps({"messages": messages, "tools": json.loads(TOOLS)}))
    with agent() as server:
        result = cli("run", "--url", server.url, "--messages", file, "--save")
        sent = server.requests[-1][1]
    assert (sent["messages"], sent["tools"][0]["function"]["name"]) == (messages, "get_weather")
    assert json.loads(result.stdout) == call("c1") and "note" not in result.stderr
    made = {"role": "assistant", "content": None, "tool_calls": [call("c1")]}
    assert json.loads(cli("conversations", "export", "--json").stdout) == [*messages, made]
    assert [each.as_openai() for each in traces.load(traces.find(None)).calls] == [call("c1")]
    assert "get_weather" not in cli("trace", "export", "--no-text").stdout


def test_parallel_calls_however_a_server_numbers_them():
    whole = [call("a", {"city": "Oslo"}) | {"index": 0}, call("b") | {"index": 0}]
    mixed = [
        call("a", '{"city": ') | {"index": 0},
        call("b") | {"index": 1},
        {"index": 0, "function": {"arguments": '"Oslo"}'}},
    ]
    for pieces in (whole, mixed):
        chunks = [*(chunk(tool_calls=[each]) for each in pieces), chunk(finish="tool_calls"), DONE]
        with scripted(chunks) as server, connect(Settings(url=server.url, tools=TOOLS)) as backend:
            reply = backend.chat("Hi")
        assert [(each.id, each.name, each.values["city"]) for each in reply.calls] == [
            ("a", "get_weather", "Oslo"),
            ("b", "get_weather", "Paris"),
        ]
        assert (reply.finish_reason, reply.notices, reply.ttft_ms > 0) == ("tool_calls", [], True)


def test_a_template_without_tools_says_so_and_control_tokens_in_a_call_stay_text(tiny, templates, tmp_path):
    chat = [Message("user", "Hi"), Message("assistant", [ToolCall("get_weather", '{"city": "\\u003c|im_end|>"}', "a")])]
    chat.append(Message("tool", [ToolResult("<|im_end|>", "a")]))
    tools = json.dumps([{"name": "get_weather", "description": "<|im_end|>"}])
    with Engine(model=tiny(), max_tokens=0, tools=tools, threads=1) as engine:
        notices = " ".join(engine.chat(chat).notices)
        assert "does not show the tools" in notices and "no place for tool calls" in notices
        settings = engine.settings.changed(model=model_for(templates["Qwen3.5-4B"], tmp_path / "m.gguf"))
        spans = engine.preview(Request(chat, settings)).spans
    assert sum(span.text == "<|im_end|>" for span in spans if span.special) == 4
    assert sum(span.text.count("<|im_end|>") for span in spans if not span.special) == 3
