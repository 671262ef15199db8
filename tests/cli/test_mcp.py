"""`run --mcp`, with a real MCP server."""

import json

import pytest

from support import cli
from support.mcp_files import calls_made, server_file
from support.server import DONE, Response, chunk, scripted, stream
from support.templates import model_for
from tokenglass.diagnostics import traces
from tokenglass.engine.conversations.store import Store


def calling(name, **arguments):
    call = {"index": 0, "id": "c1", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [chunk("Let me see."), chunk(tool_calls=[call]), chunk(finish="tool_calls"), DONE]


def playing(*replies):
    script = iter(replies)
    return scripted(lambda _: next(script))


def test_allowed_tools_run_round_by_round_and_a_pipe_gets_only_the_answer(tmp_path):
    flags = ("--mcp", server_file(tmp_path), "--allow-tool", "add", "--allow-tool", "die", "--save")
    with playing(calling("add", a=2, b=3), calling("die"), calling("add", a=5, b=1), stream("Six.")) as server:
        result = cli("run", "--url", server.url, *flags, "Sum")
        sent = server.requests[-1][1]
    assert (result.returncode, result.stdout) == (0, "Six.\n")
    assert 'tool call: add({"a": 2, "b": 3})\ntool result: 5\n' in result.stderr
    results = [message["content"] for message in sent["messages"] if message["role"] == "tool"]
    assert (results[0], results[2]) == ("5", "6") and "out of cheese" in results[1]
    assert len(traces.stored()) == 4 and len(Store().load().path) == 8


def test_a_tool_that_is_not_allowed_never_runs_nor_does_one_from_a_conversation(tmp_path):
    file = server_file(tmp_path)
    with playing(calling("add", a=2, b=3), stream("No.")) as server:
        refused = cli("run", "--url", server.url, "--mcp", file, "--allow-tool", "die", "--save", "--json", "Sum")
        cli("run", "--url", server.url, "--mcp", file, "--allow-tool", "add", "--continue", "Never mind")
    assert '--allow-tool "add"' in refused.stderr and refused.json["rounds"] == []
    assert refused.json["tool_calls"] and calls_made(tmp_path) == []


@pytest.mark.slow
def test_the_rounds_are_bounded(tmp_path):
    flags = ("--mcp", server_file(tmp_path), "--allow-tool", "add", "--max-rounds", 2, "--json")
    with scripted(calling("add", a=1, b=1)) as server:
        result = cli("run", "--url", server.url, *flags, "Sum")
    assert [round["results"][0]["content"] for round in result.json["rounds"]] == ["2", "2"]
    assert len(calls_made(tmp_path)) == 2 and "--max-rounds" in result.stderr
    assert all(traces.load(traces.find(round["trace"])).calls for round in result.json["rounds"])


@pytest.mark.slow
def test_a_local_model_gets_the_result_and_only_its_first_call_is_forced(templates, tmp_path):
    model = model_for(templates["Qwen-Qwen2.5-7B-Instruct"], tmp_path / "m.gguf")
    flags = ("--mcp", server_file(tmp_path), "--allow-tool", "die", "--tool-choice", "die", "-c", 4096, "-n", 80)
    report = cli("run", "-m", model, *flags, "--seed", 1, "--json", "Go").json
    assert len(report["rounds"]) == 1 and report["settings"]["tool_choice"]["value"] == "auto"
    assert "<tool_response>\nError: the MCP server test ended" in traces.load(traces.find(report["trace"])).prompt.text


@pytest.mark.slow
def test_wrong_flags_are_refused(tmp_path):
    assert "need --mcp" in cli("run", "--allow-tool", "add", "Hi").stderr
    misspelt = cli("run", "-m", "absent", "--mcp", server_file(tmp_path), "--allow-tool", "ad", "Hi")
    assert misspelt.returncode == 2 and "names ad, and the tools are: add," in misspelt.stderr
    (tmp_path / "all.json").write_text('{"mcp": "mcp.json"}')
    assert "unknown setting 'mcp'" in cli("run", "--config", tmp_path / "all.json", "Hi").stderr


@pytest.mark.slow
def test_a_result_is_kept_when_the_next_round_is_refused(tmp_path):
    flags = ("--mcp", server_file(tmp_path), "--allow-tool", "add", "--save", "--json")
    with playing(calling("add", a=2, b=3), Response({"error": "too long"}, status=400)) as server:
        result = cli("run", "--url", server.url, *flags, "Sum")
    assert result.returncode and result.json["rounds"][0]["results"][0]["content"] == "5"
    assert "too long" in result.json["error"]
    assert Store().load(result.json["conversation"]).path[-1].content == "5"
