import ctypes
import gzip
import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from support import TOKENGLASS, Process, apis, cli, posix_only
from support.server import CUT, DONE, STALL, Response, chunk, scripted, serve, stream, usage
from support.tapping import tapped
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.tap import proxy
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings

CHAT = "/v1/chat/completions"
KEY = "sk-0123456789abcdef"
TOOL = {"name": "weather", "input_schema": {"type": "object", "required": ["city"]}}


def asking(*texts, **more):
    roles = ["system", "user", "assistant", "user"]
    return {
        "model": "m",
        "stream": True,
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)],
        **more,
    }


def counted(prompt, cached=None):
    return [chunk("Fine.", "stop"), usage(prompt, 2, cached), DONE]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """One tap for these tests. `rig(reply, body)` sends a request through it, and `reply` is the server's answer."""
    with pytest.MonkeyPatch.context() as patch, serve(None) as server, httpx.Client(trust_env=False) as client:
        patch.setenv("TOKENGLASS_HOME", str(tmp_path_factory.mktemp("tap")))
        with tapped(server.url) as tap:

            def send(reply, body=None, path=CHAT, **options):
                server.respond = reply if callable(reply) else lambda *_: reply
                return client.post(tap.url + path, json=body or asking("Be kind.", "Hi"), **options)

            send.tap = tap
            send.server = server
            send.client = client
            send.next = tap.next
            send(stream("a"))
            tap.next()  # the recorder has its home now
            yield send


def test_bytes_headers_and_errors_pass_as_they_are(rig):
    odd = [
        b": comment\r\n\r\n",
        b'data: {"choices":[{"delta":{"content":"\xe5\x9f',
        b'\xbc"}}]}\n\n',
        chunk(finish="stop"),
        DONE,
    ]
    answer = rig(Response(odd, headers={"X-Mine": "1"}), path=f"{CHAT}?a=%2F&b", headers={"X-Yours": "2"})
    path, _, headers = rig.server.requests[-1]
    assert (answer.content, answer.headers["X-Mine"], path, headers["X-Yours"]) == (
        b"".join(odd),
        "1",
        f"{CHAT}?a=%2F&b",
        "2",
    )
    assert traces.load(Path(rig.next().trace)).text == "埼"
    answer = rig(Response({"error": {"message": "no"}}, 429, {"Retry-After": "3"}))
    assert (answer.status_code, answer.headers["Retry-After"], rig.next().error) == (
        429,
        "3",
        "the server answered 429: no",
    )
    assert rig(Response([b"x"], 307, {"Location": "/elsewhere"}), path="/other").status_code == 307
    packed = Response([gzip.compress(b"".join(stream("a", "b")))], headers={"Content-Encoding": "gzip"})
    assert rig(packed).headers["Content-Encoding"] == "gzip" and traces.load(Path(rig.next().trace)).text == "ab"


def test_a_chunk_is_not_held_back_and_either_side_may_hang_up(rig):
    rig.server.respond = lambda *_: [chunk("So"), STALL]
    with rig.client.stream("POST", rig.tap.url + CHAT, json=asking("a", "b")) as answer:
        assert next(answer.iter_raw()) == chunk("So")
    assert rig.server.hung_up.wait(10) and rig.next().finish_reason == "cancelled"
    with pytest.raises(httpx.RemoteProtocolError):
        rig([chunk("So"), CUT])
    summary = rig.next()
    assert "was cut" in summary.error
    assert traces.load(Path(summary.trace)).text == "So"


def test_clients_at_once_are_neither_lost_nor_mixed(rig):
    together = threading.Barrier(8)

    def echo(path, body):
        together.wait(20)
        return stream(*body["messages"][-1]["content"])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: rig(echo, asking("s", f"client {number}")), range(32)))
    recordings = [traces.load(Path(rig.next().trace)) for _ in range(32)]
    assert {(each.text, each.request.messages[-1].content) for each in recordings} == {
        (f"client {n}",) * 2 for n in range(32)
    }


def test_no_key_or_cookie_is_recorded_even_if_it_is_echoed(rig):
    sent = {
        "headers": {"Authorization": f"Bearer {KEY}", "Cookie": "session=crumbs0123456"},
        "path": f"{CHAT}?key=inthequery",
    }
    for reply in (
        stream("Your key is ", KEY[:9], KEY[9:]),
        Response({"error": f"{KEY} crumbs0123456 inthequery"}, 401),
    ):
        rig(reply, asking("s", f"I have {KEY}", api_key="inthebody"), **sent)
        assert rig.server.requests[-1][2]["Authorization"] == f"Bearer {KEY}"
        summary = rig.next()
        kept = Path(summary.trace).read_text() + str(summary)
        assert not [
            each for each in (KEY[9:], KEY[9:].encode().hex(), "crumbs", "inthequery", "inthebody") if each in kept
        ]


@pytest.mark.parametrize("make", [apis.chat, apis.responses, apis.messages])
def test_a_key_that_the_pieces_of_a_call_spell_is_not_recorded(rig, make):
    reply = make("", [("read", {KEY: 1, "path": "a"})])  # its first piece ends inside the key
    rig(reply.wire(), reply.request, reply.path, headers={"Authorization": f"Bearer {KEY}"})
    summary = rig.next()
    kept = Path(summary.trace).read_text() + str(summary) + summary.searchable
    assert KEY[4:] not in kept and KEY[4:].encode().hex() not in kept and summary.findings == []
    assert traces.load(Path(summary.trace)).calls[0].values == {"[key]": 1, "path": "a"}


def test_a_foreign_host_is_refused_and_reaches_nothing(rig):
    before = len(rig.server.requests)
    assert rig(stream("a"), headers={"Host": "rebound.example"}).status_code == 403
    assert len(rig.server.requests) == before


def test_what_cannot_be_recorded_still_passes(rig, monkeypatch):
    assert (
        rig(stream("a"), ["no object"]).content == b"".join(stream("a"))
        and "not a JSON object" in rig.next().notices[0]
    )
    assert rig(stream("a"), {"messages": [7, {"role": [], "content": {"a": 1}}], "tools": 3, "seed": "x"}).is_success
    assert rig.next().trace
    monkeypatch.setattr(proxy, "BODY_LIMIT", 200)
    assert rig(stream(*"abcdef")).content == b"".join(stream(*"abcdef")) and "over the limit" in rig.next().notices[0]


def test_a_cache_miss_shows_where_the_request_changed_and_a_hit_shows_nothing(rig):
    def turn(system, *more, counts):
        rig(counted(*counts), asking(system, "Hi", *more, model="clock"))
        return rig.next()

    turn("You help. It is 12:01.", counts=(100, 0))
    assert turn("You help. It is 12:01.", "Fine.", "And?", counts=(120, 100)).cache_miss is None
    summary = turn("You help. It is 12:02.", "Fine.", "And?", counts=(120, 5))
    miss = summary.cache_miss
    assert "12:01" in summary.notices[0] and "12:01" not in Path(summary.trace).read_text()  # another trace's text
    assert miss.startswith("message 1 (system) differs from the request before at character 20") and "12:02" in miss


def test_a_prompt_that_is_cut_or_stops_growing(rig):
    def kinds(tokens, *texts):
        rig(counted(tokens), asking(*texts, model="cut"))
        return [each["kind"] for each in rig.next().findings]

    words = "word " * 500
    assert kinds(200, "a", words) == ["truncated_prompt"] and kinds(520, "b", words) == []
    assert kinds(515, "b", words, "Fine.", "more " * 20) == ["truncated_prompt"]


def test_tool_calls_in_every_api_are_judged(rig):
    past = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t0", "name": "weather", "input": {"city": "A"}}]}
    ]
    past += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t0", "content": "Rain"}]}]
    for make in (apis.ollama_chat, apis.responses, apis.messages):
        for town, outcome in {"town": "bad_tool_call", "city": "tool_calls"}.items():
            reply = make("", calls=[("weather", {town: "B"})], prompt_tokens=95, cached_tokens=90)
            body = {"model": "m", "stream": True, "messages": past, "input": "Hi", "tools": [TOOL]}
            rig(reply.wire(), body, reply.path)
            summary = rig.next()
            assert summary.outcome == outcome, reply.path
    called, result = traces.load(Path(summary.trace)).request.messages
    assert (called.calls[0].values, result.role, result.content) == ({"city": "A"}, "tool", "Rain")
    assert summary.usage.items() >= {"prompt_tokens": 95, "cached_tokens": 90}.items()


@pytest.mark.skipif(not psutil.LINUX, reason="tgkill")
def test_the_command_prints_a_line_each_and_leaves_nothing_running():
    with serve(lambda *_: stream("TheĠlatestĠnewsĊĊInĠtheĠworld")) as server:
        command = [TOKENGLASS, "tap", "--url", server.url, "--port", "0", "--headless", "--json"]
        with Process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            url = process.stderr.readline().split()[2]
            httpx.post(url + CHAT, json=asking("a", "b"), trust_env=False)
            line = json.loads(process.stdout.readline())
            children = psutil.Process(process.pid).children()
            assert "cannot listen" in cli("tap", "--url", server.url, "--port", url.rpartition(":")[2]).stderr
            process.send_signal(signal.SIGSTOP)  # a busy machine: the main thread hears Ctrl+C after its wait was due
            time.sleep(0.2)
            ctypes.CDLL(None).tgkill(process.pid, process.pid, signal.SIGINT)
            process.send_signal(signal.SIGCONT)
            assert (process.wait(20), process.stderr.read()) == (130, "")
    assert url.startswith("http://127.0.0.1:") and line["findings"][0]["kind"] == "marker_leak"
    assert "curl -N" in cli("trace", "export", line["trace"]).stdout
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, 2)[1])


@posix_only("POSIX signals")
def test_ending_the_whole_service_loses_no_trace():
    """systemd and `docker stop` signal the recorder too."""
    with serve(lambda *_: stream("a", "b")) as server:
        command = [TOKENGLASS, "tap", "--url", server.url, "--headless"]
        with Process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            url = process.stderr.readline().split()[2]
            httpx.post(url + CHAT, json=asking("a"), trust_env=False)
            process.stdout.readline()
            children = psutil.Process(process.pid).children()
            for child in children:
                child.suspend()
            httpx.post(url + CHAT, json=asking("b"), trust_env=False)
            for child in children:
                child.terminate(), child.resume()
            process.terminate()
            assert process.wait(20) == 143 and len(traces.stored()) == 2


def test_a_key_deep_in_a_body_is_not_recorded(rig):
    tool = {"type": "mcp", "authorization": "first-secret", "headers": {"X-Api-Key": "second-secret"}}
    rig(stream("a"), asking("a", "b", tools=[tool]))
    summary = rig.next()
    assert "-secret" not in Path(summary.trace).read_text()


def test_moving_an_editors_cursor_is_no_cut(rig):
    for at in (100, 150):
        body = {"model": "fim", "stream": True, "prompt": "word " * at, "suffix": "word " * (200 - at)}
        rig(apis.completions("Fine.", prompt_tokens=400).wire(), body, "/v1/completions")
        assert rig.next().findings == []


@pytest.mark.parametrize("key", ["anything", "not-needed", "Password", "12345678", "sk-no-key-required", "messages"])
def test_a_placeholder_key_leaves_the_text_alone(rig, key):
    text = f"Do not change {key} else."
    sent = {"headers": {"Authorization": f"Bearer {key}", "Cookie": "a=not change"}}
    rig(stream(text), asking("s", text), **sent)
    summary = rig.next()
    recording = traces.load(Path(summary.trace))
    assert (recording.request.messages[-1].content, recording.text) == (text, text)
    assert not any("A key or cookie" in notice for notice in summary.notices)
    rig(Response({"error": f"The key {key} is wrong"}, 401), asking("s", f"I set API_KEY={key}"), **sent)
    recording = traces.load(Path(rig.next().trace))
    assert "The key [key] is" in recording.error and recording.request.messages[-1].content == "I set API_KEY=[key]"


@pytest.mark.parametrize("key", ["hunter2hunter2", "correct-horse-battery", "qWeRtYuIoPaS", "abcdefghijklmnopqrst"])
def test_a_weak_key_is_still_a_key(rig, key):
    rig(stream("a"), asking("s", f"It is {key}."), headers={"Authorization": f"Bearer {key}"})
    assert key not in Path(rig.next().trace).read_text()


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "http://localhost.evil.example", "null", "http://203.0.113.9", "http://["]
)
def test_a_foreign_web_page_is_refused_and_reaches_nothing(rig, origin):
    before = len(rig.server.requests)
    answer = rig(stream("a"), headers={"Origin": origin, "Content-Type": "text/plain"})
    assert (answer.status_code, len(rig.server.requests)) == (403, before)


@pytest.mark.parametrize(
    "origin",
    [
        *["vscode-webview://1a2b", "vscode-file://vscode-app", "app://obsidian.md", "tauri://localhost", "file://"],
        *["http://tauri.localhost", "http://localhost:3000", "http://127.0.0.1:8080", "http://[::1]:5173"],
    ],
)
def test_editors_and_pages_on_this_machine_pass(rig, origin):
    assert rig(stream("a"), headers={"Origin": origin}).is_success and rig.next().trace


def test_a_web_page_can_be_allowed():
    with serve(lambda *_: {}) as server, Tap(Settings(url=server.url), 0, origins=["https://Chat.example/"]) as tap:
        origins = "https://chat.example", "http://chat.example"
        answers = [httpx.get(tap.url, headers={"Origin": origin}, trust_env=False) for origin in origins]
    assert [answer.status_code for answer in answers] == [200, 403]


def function(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


@pytest.mark.parametrize(
    "odd",
    [
        [function("odd", a={"type": "str"})],
        [function("odd", a={"type": "array", "items": [{"type": "string"}]})],
        [function("odd", a={"type": "string", "required": True})],
        [function("odd", a={"type": "string"}), function("odd", a={"type": "number"})],
    ],
)
def test_one_odd_tool_is_named_and_the_others_are_judged(rig, odd):
    def calling(name, arguments):
        call = {"index": 0, "id": "c", "function": {"name": name, "arguments": json.dumps(arguments)}}
        tools = [*odd, function("count", n={"type": "integer"}), function("count", n={"type": "integer"})]
        rig([chunk(tool_calls=[call]), chunk(finish="tool_calls"), DONE], asking("s", "Go", tools=tools))
        return rig.next()

    assert [calling(*call).outcome for call in (("count", {"n": "x"}), ("invented", {}))] == ["bad_tool_call"] * 2
    assert calling("count", {"n": 1}).outcome == "tool_calls"
    summary = calling("odd", {"a": 1})
    (sentence,) = traces.load(Path(summary.trace)).unchecked
    assert summary.outcome == "tool_calls" and sentence in summary.notices
    assert sentence.startswith("The arguments of odd are not checked")


def test_a_schema_that_cannot_be_read_is_named_also_by_why():
    shape = {"type": "json_schema", "json_schema": {"schema": {"type": "dict"}}}
    with scripted(stream("[]")) as server, tapped(server.url) as tap:
        httpx.post(tap.url + CHAT, json=asking("s", "Go", response_format=shape), trust_env=False)
        found = cli("why", tap.next().trace, "--json").json
    assert "Not all of it could be checked" in found["summary"] and "not checked against its" in found["steps"][-1]
