"""The `tools` and `reasoning` groups, and what `why` makes of the same faults."""

import json

import pytest

from support import cli, damage
from support.agent import TOOLS, agent
from support.server import llama_server, serve
from support.templates import model_for
from support.tiny import CHATML, END
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Message, Request, Settings, connect

SHOWN = "tools.offered", "tools.history", "tools.encoding"
QWEN = "Qwen-Qwen2.5-7B-Instruct"


def doctor(*only, **values):
    with connect(Settings(**values)) as backend:
        return {each.id: each for each in examine(backend, backend.settings, only or ("tools", "reasoning"), True)}


def having(status, results):
    return [name for name, each in results.items() if each.status == status]


def why(text, **values):
    with connect(Settings(seed=1, **values)) as backend:
        recording = record(backend, Recording(request=Request([Message("user", text)], backend.settings)))
        found = explain(backend, recording)
    return [each.kind for each in recording.findings], found.verdict, found.culprit


@pytest.mark.slow
def test_a_healthy_server_passes():
    with agent() as server:
        results = doctor(url=server.url)
    assert (having("skip", results), len(having("pass", results))) == (["tools.encoding"], 9)


@pytest.mark.parametrize(
    ("fault", "failed", "warned"),
    [
        ("ignores tools", [], ["tools.offered"]),
        ("drops results", ["tools.history"], []),
        ("leaks", ["tools.call", "tools.required"], []),
        ("swallows", ["tools.call", "tools.required"], []),
        ("leaks in a stream", ["tools.call", "tools.stream", "tools.required"], []),
        ("says stop", ["tools.call"], []),
        ("encodes twice", ["tools.call", "tools.required"], []),
        ("ignores required", ["tools.required"], []),
        ("ignores the schema", ["tools.schema"], []),
        ("reasons in JSON", ["tools.schema"], []),
        ("reasons aloud", ["reasoning.apart"], []),
        ("reasons aloud when whole", ["reasoning.stream"], []),
        ("always reasons", [], ["reasoning.switch"]),
        ("weak", [], ["tools.call"]),
        ("strays", [], ["tools.call"]),
    ],
)
def test_a_servers_fault_fails_and_a_weak_model_only_warns(fault, failed, warned):
    with agent(fault) as server:
        results = doctor(url=server.url)
    assert (having("fail", results), having("warn", results)) == (failed, warned)
    assert [name for name, result in results.items() if result.reproduce] == failed
    assert not any("llama-server" in result.advice for result in results.values())


def ollama_whose_model_writes(text, sent=""):
    """A scripted Ollama that sends only `sent` of what its model writes in a chat, and all of it as a completion."""

    def respond(path, body):
        done = {"done": True, "done_reason": "stop", "eval_count": 30}
        if path == "/v1/models":
            return {"data": [{"id": "weak:latest", "owned_by": "library"}]}
        if path == "/api/chat" and body.get("_debug_render_only"):
            return {"_debug_info": {"rendered_template": json.dumps([body["messages"], body.get("tools")])}}
        if path == "/api/chat":
            return {"message": {"content": sent}, **done}
        if path == "/api/generate":
            return {"response": text, **done}
        return {"version": "0.1"}

    return serve(respond)


@pytest.mark.parametrize("as_text", [False, True], ids=["swallowed", "as text"])
@pytest.mark.parametrize(
    ("call", "status"),
    [
        ('{"name": <function-name>, "arguments": <args-json-object>}', "warn"),
        ('{"name": "get_weather", "arguments": <args-json-object>}', "warn"),
        ('{"name": "weather", "arguments": {"city": "Paris"}}', "warn"),
        ('{"name": "get_weather", "arguments": {"city": "Paris"}}', "fail"),
    ],
)
def test_only_a_valid_call_can_be_lost(call, status, as_text):
    written = f"<tool_call>\n{call}\n</tool_call>"
    with ollama_whose_model_writes(written, sent=written if as_text else "") as server:
        results = doctor("tools.call", "tools.required", url=server.url)
    assert results["tools.call"].status == status
    assert ("Modelfile" if status == "fail" else "Use a stronger model.") in results["tools.call"].advice
    assert results["tools.required"].status == "warn"


def test_the_check_of_offered_tools_generates_nothing():
    with ollama_whose_model_writes("") as server:
        assert doctor("tools.offered", url=server.url)["tools.offered"].status == "pass"
    [chat] = [body for path, body, _ in server.requests if path in ("/api/chat", "/api/generate")]
    assert chat["_debug_render_only"]


@pytest.mark.parametrize(
    ("fault", "values", "expected"),
    [
        ("leaks", {"tools": TOOLS}, (["tool_call_leak"], "server", "parser")),
        ("swallows", {"tools": TOOLS}, (["empty_reply"], "server", "parser")),
        ("encodes twice", {"tools": TOOLS}, (["bad_tool_call"], "server", "parser")),
        ("reasons in JSON", {"json_schema": "{}"}, (["empty_reply"], "server", "parser")),
        ("reasons aloud", {"thinking": "on"}, (["reasoning_leak"], "server", "parser")),
        ("ignores tools", {"tools": TOOLS, "tool_choice": "required"}, (["ignored_setting"], "server", None)),
        ("ignores the schema", {"json_schema": "{}"}, (["schema_violation"], "server", "sampler")),
        ("strays when hot", {"tools": TOOLS, "temperature": 2}, (["bad_tool_call"], "sampling", "sampler")),
        ("strays", {"tools": TOOLS}, (["bad_tool_call"], "model", "model")),
    ],
)
def test_why_names_the_part_of_a_server(fault, values, expected):
    with agent(fault) as server:
        assert why("And the weather?", url=server.url, **values) == expected


@pytest.mark.slow
def test_why_asks_a_foreign_server_again_only_when_told_to(tmp_path):
    with agent("leaks") as server:
        trace = cli("run", "--url", server.url, "--tools", TOOLS, "--json", "The weather?").json["trace"]
        assert cli("why", "--json").json["culprit"] == "parser"
        with open(trace) as file:
            other = tmp_path / "other.jsonl"
            other.write_text(file.read().replace(server.url, "http://host.invalid"))
        refused = cli("why", other)
        assert (refused.returncode, "add --url http://host.invalid" in refused.stderr) == (2, True)
        assert cli("why", other, "--url", server.url, "--json").json["verdict"] == "server"


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("{{- tool | tojson }}", "", "tools.offered"),
        ("in message.tool_calls", "in []", "tools.history"),
        ('message.role == "tool" %}', 'message.role == "function" %}', "tools.history"),
        ("arguments | tojson", "arguments | tojson | tojson", "tools.encoding"),
    ],
)
def test_a_template_that_loses_something(old, new, check, templates, tmp_path):
    assert old in templates[QWEN]
    model = model_for(templates[QWEN].replace(old, new), tmp_path / "m.gguf")
    assert having("fail", doctor(*SHOWN, model=model, threads=1)) == [check]


def test_a_local_model_with_tools_and_reasoning_fails_nothing(templates, tiny):
    results = doctor(model=tiny(template=templates["Qwen3.5-4B"], context=8192), threads=1)
    assert (having("fail", results), having("warn", results)) == ([], ["tools.call"])  # its weights are random
    assert {*SHOWN, "tools.schema", "reasoning.apart", "reasoning.switch"} <= {*having("pass", results)}


@pytest.mark.slow
def test_a_real_server_with_and_without_jinja(starter, templates, tmp_path):
    file = tmp_path / "tools.jinja"
    file.write_text(templates[QWEN])
    with llama_server(starter, "--jinja", "--chat-template-file", file, threads=1) as url:
        results = doctor(*SHOWN, "tools.schema", url=url)
        assert having("pass", results) == list(results)
    with llama_server(starter, "--no-jinja", threads=1) as url:
        results = doctor(url=url)
    assert (having("warn", results), having("fail", results)) == (["tools.offered"], [])
    assert "--jinja" in results["tools.offered"].summary


@pytest.mark.slow
def test_why_tells_a_local_template_from_the_sampler_and_the_model(tiny, templates, tmp_path, sound_file):
    values = {"threads": 1, "max_tokens": 40, "temperature": 0}
    silent = damage.copy(tiny(), tmp_path)  # whatever it reads, it ends its turn
    damage.tensor(silent, "token_embd.weight").view("f")[:, 0] = 1e3
    damage.tensor(silent, "output.weight").view("f")[END, 0] = 9
    assert why("Hi", model=str(silent), **values) == (["empty_reply"], "model", "model")
    assert why("Hi", model=str(silent), tools=TOOLS, **values) == (["empty_reply"], "prompt", "template")
    broken = damage.rewrite(
        silent, tmp_path / "b.gguf", {"tokenizer.chat_template": "{% if tools %}{% endif %}" + CHATML}
    )
    assert why("Hi", model=str(broken), tools=TOOLS, **values) == (["empty_reply"], "model_file", "template")
    schema = json.dumps({"enum": ["a.b"]})
    assert why("Hi", model=tiny(), json_schema=schema, stop=".", **values) == (
        ["schema_violation"],
        "sampling",
        "sampler",
    )
