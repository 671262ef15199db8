"""`why` on a server's reply, and the servers that Tokenglass launches."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import TOKENGLASS, Process, cli, damage, posix_only
from support.proxy import Upstream, healthy, looping_past, proxy
from support.server import Response, llama_server, scripted, stream
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.compare.servers import compare
from tokenglass.diagnostics.doctor.endpoint.handles import teacher_forcing
from tokenglass.diagnostics.doctor.endpoint.prompts import filler
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.engine import EngineError, Message, Reply, Request
from tokenglass.engine.events import Alternative, Done, Exchange, Token
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.command_secrets import without_secrets
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.launch import LaunchedServer

LOOP = stream(*[" again"] * 90)
FINE = stream("A", " fine", " reply.", prompt_tokens=900)
CHAT = [Message(role, " ".join(filler(30, variant=n))) for n, role in enumerate(("user", "assistant") * 3)] + [
    Message("user", "Well?")
]
FLAGGED = f"{sys.executable} {Path(__file__).parents[2] / 'support' / 'flagged_server.py'} --port {{port}}"


def why(url, messages=CHAT, file=None, **values):
    with Endpoint(url=url, **{"temperature": 0} | values) as endpoint:
        recording = Recording(request=Request(messages, endpoint.settings))
        with suppress(EngineError):
            record(endpoint, recording)
        return explain(endpoint, traces.load(recording.trace), model=file)


@pytest.mark.parametrize(
    ("answer", "values", "verdict", "setting"),
    [
        (lambda body: FINE, {}, "healthy", None),
        (lambda body: LOOP, {}, "inconclusive", None),
        (lambda body: LOOP if body["stream"] else FINE, {}, "server", "stream"),
        (lambda body: stream("TheĠlatestĠnewsĊĊInĠtheĠworld"), {}, "server", None),
        (
            lambda body: LOOP if body.get("presence_penalty") else FINE,
            {"presence_penalty": -2, "top_k": 3},
            "sampling",
            "presence_penalty",
        ),
        (lambda body: LOOP if body["seed"] == 5 else FINE, {"seed": 5, "temperature": 1}, "sampling", "seed"),
        (lambda body: LOOP if body["temperature"] else FINE, {"temperature": 3}, "sampling", "temperature"),
        (lambda body: Response({"error": "boom"}, 500), {}, "server", None),
        (lambda body: Response({"error": "roles must alternate"}, 400), {}, "prompt", None),
    ],
)
def test_each_cause_is_told_from_the_others(answer, values, verdict, setting):
    with scripted(answer) as server:
        found = why(server.url, **values)
    assert (found.verdict, found.setting) == (verdict, setting), found.steps


def test_a_fault_that_the_prompt_has_too():
    with scripted(lambda body: LOOP if "again" in str(body) else FINE) as server:
        assert why(server.url, [Message("user", "Go on:" + " again" * 90)]).verdict == "prompt"


@posix_only("a POSIX shell")
def test_the_request_is_shrunk_and_the_report_reproduces_it():
    tools = json.dumps([{"name": name} for name in ("a", "b", "poison", "c")])
    chat = [*CHAT[:2], Message("user", "It's `$(true)` \x1b[2J " + CHAT[2].content * 9), *CHAT[3:]]

    def answer(body):
        return Response({"error": "boom"}, 500) if "poison" in str(body) and "$(true)" in str(body) else FINE

    with scripted(answer) as server:
        smallest = why(server.url, chat, tools=tools).evidence["smallest_request"]
        assert [tool["function"]["name"] for tool in smallest["tools"]] == ["poison"] and smallest["stream"] is False
        assert (
            len(smallest["messages"]) == 2 and len(smallest["messages"][0]["content"]) < 60 and "top_k" not in smallest
        )
        report = cli("trace", "export").stdout
        assert "## Verdict: server" in report and "\x1b" not in report
        line = next(line for line in report.split("\n") if line.startswith("curl "))
        assert "boom" in subprocess.run(line, shell=True, capture_output=True, text=True).stdout
        assert server.requests[-1][1] == smallest
    assert cli("trace", "list", "--json").json[0]["verdict"] == "server"


@pytest.mark.slow
def test_a_real_server_is_compared_with_its_own_file(starter):
    with llama_server(starter, "-c", 512, threads=1) as url:
        upstream = Upstream(url)
        asked = [Message("user", "Name a colour, any colour that you like.")]
        with proxy(upstream, healthy) as server:
            found = why(server.url, asked, max_tokens=8)
        assert (found.verdict, found.reference) == ("healthy", "this build on the same file")
        with proxy(upstream, looping_past(4)) as server:  # too short for any detector
            found = why(server.url, asked, max_tokens=8)
        assert (found.verdict, found.first_token) == ("server", 0), found.steps


def test_a_servers_faulty_file_is_blamed(starter, tmp_path):
    file = damage.copy(starter, tmp_path)
    weights = damage.tensor(file, "blk.3.attn_norm.weight").view("f")
    weights[0, 0] = float("nan")
    with scripted(LOOP) as server:
        found = why(server.url, file=str(file))
    assert (found.verdict, found.fix) == (
        "model_file",
        f"tokenglass fix {file} --original REPO -o ./damaged-fixed.gguf",
    )


def servers():
    return [
        p for p in psutil.process_iter(["cmdline"]) if any("flagged_server" in word for word in p.info["cmdline"] or ())
    ]


@pytest.mark.slow
@posix_only("a table of sockets, which Wine lacks")
def test_a_launched_server_is_restarted_to_name_the_flag_and_always_stopped():
    with LaunchedServer(FLAGGED, 60) as server:
        assert why(server.url).verdict == "inconclusive"  # without its file or its flags, a loop shows no more
    found = cli("why", "--launch", f"{FLAGGED} -ngl 0 -fa off", "--json").json
    assert (found["verdict"], found["flag"], found["setting"]) == ("server", "-ub 32", "ubatch") and not servers()
    with Process([TOKENGLASS, "bench", "--launch", FLAGGED, "-r", "9999"], stderr=subprocess.DEVNULL) as process:
        while True:
            running = [server for server in servers() if server.pid != process.pid and server.net_connections()]
            if running:
                break
            assert process.poll() is None
        process.kill()
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(running, 10)[1])


def test_a_server_that_never_comes_up_exits_with_125():
    result = cli("doctor", "--launch", "echo no such model {port} >&2 && exit 7")
    assert result.returncode == 125 and "status 7: no such model" in result.stderr
    assert (
        cli(
            "doctor", "--launch", f'{sys.executable} -c "import time; time.sleep(60)" {{port}}', "--timeout", 0.2
        ).returncode
        == 125
    )
    assert cli("doctor", "--launch", "llama-server").returncode == 2


@pytest.mark.slow
def test_diff_compares_two_real_servers(tiny, starter):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH")
    command = f"llama-server -m {tiny(vocabulary=starter)} -t 1 -c 1024 --port {{port}}"
    common = "diff", "--json", "--tokens", 40, "--launch", command, "--launch"
    assert not cli(*common, f"{command} -ub 8").json["diverges"]
    assert cli(*common, f"{command} --rope-freq-base 3").json["diverges"]


def test_a_long_loop_is_given_room_to_show_again():
    paragraph = [f" {word}" for word in filler(110, variant=3)]
    with scripted(lambda body: stream(*(paragraph * 5)[: body.get("max_tokens")])) as server:
        found = why(server.url)
    assert "draw" in found.ruled_out and "Sent again, as it was: the loop again." in found.steps


def test_a_refused_limit_is_sent_as_it_was():
    with scripted(
        lambda body: Response({"error": "too many"}, 400) if body.get("max_tokens", 0) > 999 else FINE
    ) as server:
        assert why(server.url, max_tokens=32000).verdict == "prompt"


@pytest.mark.parametrize(("always", "verdict"), [(True, "server"), (False, "prompt")])
def test_a_message_is_blamed_only_if_the_fault_goes_with_it(always, verdict):
    leak = "TheĠlatestĠnewsĊĊInĠtheĠworld"
    with scripted(lambda body: stream(leak) if always or leak in str(body) else FINE) as server:
        assert why(server.url, [CHAT[0], Message("assistant", leak), CHAT[-1]]).verdict == verdict


@posix_only("a POSIX shell")
def test_a_long_request_still_runs_as_a_curl_line():
    exchange = Exchange("/v1/chat/completions", {"messages": [{"content": "it's %s \\n" * 20000}]}, False)
    with scripted({}) as server:
        subprocess.run(["bash"], input=bodies.curl(server.url, exchange), text=True, capture_output=True, check=True)
    assert server.requests[-1][1] == exchange.body


def test_a_launch_command_is_shown_without_its_keys():
    line = "HF_TOKEN=hf_a serve --api-key 'b c' --hf-token=d --max-tokens 5 -hft e --port {port}"
    assert (
        without_secrets(line) == "HF_TOKEN=KEY serve --api-key KEY --hf-token=KEY --max-tokens 5 -hft KEY --port {port}"
    )


def test_a_server_that_falls_silent_differs():
    def replies(silent):
        token = Token(1, "a", "61", "a", 1, top=[Alternative(1, "a", -0.1)])
        return [
            Reply(tokens=[] if n >= silent else [token], done=Done("stop" if n >= silent else "length", 1))
            for n in range(8)
        ]

    assert [compare(replies(8), replies(n))["diverges"] for n in (8, 7, 4)] == [False, False, True]


def test_a_reply_is_scored_in_any_plausible_spelling(engine):
    """The model writes N, oted. "Note" is plausible too, and then "d" is not."""
    chat = "<|im_start|>assistant\nNoted, thank you.\n\nNoted, thank you.<|im_end|>\n<|im_start|>user\nWhat was note 0?"
    asked = [Message("user", f"{chat}<|im_end|>\n<|im_start|>assistant\n")]
    job = teacher_forcing.score_reply
    request = Request(asked, engine.settings.changed(raw=True, special=True))
    assert engine.call(job, request, ["Noted, thank you."], False, 5)["implausible"] is None
    assert engine.call(job, request, ["Noted, thank zebra."], False, 5)["implausible"]["offset"] == 12


def test_a_reply_is_scored_in_the_servers_own_spelling(engine):
    request = Request([Message("user", "It was the end.")], engine.settings.changed(raw=True))
    spellings = [
        engine.call(teacher_forcing.score_reply, request, chunks, False, 30) for chunks in (["\n\n"], ["\n", "\n"])
    ]
    assert [len(spelling["gaps"]) for spelling in spellings] == [1, 2]


def test_a_sweep_that_a_server_would_not_see_is_refused():
    with scripted(FINE) as server:
        result = cli("bench", "--url", server.url, "-p", 0, "-n", 4, "-ctk", "f16,q4_0")
    assert (result.returncode, result.stdout, "would compare nothing" in result.stderr) == (2, "", True)
