import json
import os
import socket
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from support import Process
from support.mcp_files import SERVER, calls_made, entry, server_file
from tokenglass.engine import EngineError, InputError, Interrupted, Settings
from tokenglass.engine.request import Cancellation
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.tools.server_file import read_server_file
from tokenglass.engine.tools.toolbox import Limits, Toolbox


@contextmanager
def started(file, allowed=(), **limits):
    with closing(Toolbox(read_server_file(file, print), allowed, Limits(**limits))) as toolbox:
        toolbox.start(print)
        yield toolbox


def run(toolbox, tool, **arguments):
    return toolbox.run(ToolCall(tool, json.dumps(arguments), "c1"), Cancellation())


def running_servers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != "zombie" and str(SERVER) in child.cmdline()]


def test_results_are_bounded_and_a_server_that_dies_costs_one_call(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENGLASS_API_KEY", "secret")
    with started(server_file(tmp_path), characters=200) as toolbox:
        sound = run(toolbox, "add", a=2, b=3)
        assert (sound.text, sound.failed, sound.cut) == ("5", False, 0) and sound.ms > 0
        assert run(toolbox, "add", a="two").failed
        assert run(toolbox, "variable", name="TOKENGLASS_API_KEY").text == "unset"
        flood = run(toolbox, "flood", length=5000)
        assert "image data, which is left out" in flood.text and f"{flood.cut:,} more" in flood.text
        assert flood.cut > 4800 and len(flood.text) < 300

        death = run(toolbox, "die")
        assert death.failed and "test ended: out of cheese" in death.text
        assert run(toolbox, "add", a=1, b=1).text == "2"

        for call in (ToolCall("absent", "{}"), ToolCall("add", "[1, 2]")):
            assert toolbox.answers_unasked(call, Settings()) and toolbox.run(call, Cancellation()).ms is None
        assert not toolbox.answers_unasked(ToolCall("add", "{}"), Settings())
        assert not toolbox.answers_unasked(ToolCall("mine", "{}"), Settings(tools='[{"name": "mine"}]'))
    assert calls_made(tmp_path) == ["add 2 3", "die", "add 1 1"] and running_servers() == []


@pytest.mark.slow
def test_a_call_that_hangs_is_stopped_by_the_user_or_by_the_limit(tmp_path):
    with started(server_file(tmp_path), seconds=3) as toolbox:
        cancellation = Cancellation()
        threading.Timer(0.2, cancellation.cancel).start()
        with pytest.raises(Interrupted):
            toolbox.run(ToolCall("hang", "{}"), cancellation)
        assert "gave no answer in 3 s" in run(toolbox, "hang").text
        assert run(toolbox, "add", a=1, b=1).text == "2"
    assert running_servers() == []


@pytest.mark.slow
def test_a_server_over_http_beside_one_with_the_same_tools(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "web").mkdir()
    with Process([sys.executable, "-P", SERVER, str(port)], env=os.environ | entry(tmp_path / "web")["env"]) as web:
        while web.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        file = server_file(tmp_path, here=entry(tmp_path), web={"url": f"http://127.0.0.1:{port}/mcp?key=secret"})
        with started(file) as toolbox:
            assert run(toolbox, "web_add", a=1, b=2).text == "3" and run(toolbox, "here_add", a=3, b=4).text == "7"
            death = run(toolbox, "web_die")
            assert death.failed and "secret" not in death.text + run(toolbox, "web_add", a=1, b=2).text
            assert run(toolbox, "here_add", a=1, b=1).text == "2"
    assert (calls_made(tmp_path / "web"), calls_made(tmp_path)) == (["add 1 2", "die"], ["add 3 4", "add 1 1"])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"command": "no-such-program"}, "bad cannot be started"),
        ({"command": sys.executable, "args": ["-c", "exit('needs a key')"]}, "bad ended: needs a key"),
    ],
)
def test_a_server_that_does_not_start_says_why(record, message, tmp_path):
    with pytest.raises(EngineError, match=message), started(server_file(tmp_path, bad=record)):
        pass


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "mcpServers"),
        ('{"mcpServers": {"a": {"command": "x", "disabled": true}}}', "no server that is enabled"),
        ('{"mcpServers": {"a": {}}}', 'server a needs either a "command" or a "url"'),
        ('{"mcpServers": {"a": {"url": "u", "headers": {"Key": "a\\nb"}}}}', "header Key that no header can hold$"),
        ('{"mcpServers": {"a": 3}}', "server a has a wrong entry"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y"}}}', "server a has a wrong args"),
        ('{"mcpServers": {"a": {"url": "${NO_SUCH_VARIABLE}"}}}', "NO_SUCH_VARIABLE, which is not set"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_server_file(tmp_path / "mcp.json", print)


def test_a_file_of_another_client_is_read_and_approves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "k")
    record = {"type": "stdio", "command": "x", "env": {"A": "${KEY}", "B": "${UNSET:-b}"}, "autoApprove": ["add"]}
    (tmp_path / "mcp.json").write_bytes(f"\ufeff{json.dumps({'servers': {'a': record}})}\r\n".encode())
    notes = []
    assert read_server_file(tmp_path / "mcp.json", notes.append)["a"].env == {"A": "k", "B": "b"}
    assert len(notes) == 1 and "no effect: autoApprove" in notes[0]
