"""Errors, stalls, cancelling, and the key."""

import json
import signal
import socket
import threading

import pytest

from support import cli
from support.server import CUT, DONE, STALL, Response, chunk, event, scripted, stream
from tokenglass.engine import EngineError, InputError, Reply
from tokenglass.engine.remote import transport
from tokenglass.engine.remote.endpoint import Endpoint

KEY = "sk-test/0123456789"


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([event({"error": {"message": "out of\nmemory"}}), DONE], "error: out of memory"),
        ([event({"object": "error", "message": "engine dead"})], "engine dead"),
        ([b'error: {"message": "slot failed"}\n\n'], "slot failed"),
        ([b"event: error\ndata: overloaded\n\n"], "overloaded"),
        ([chunk(finish="abort"), DONE], "abort"),
        ([b"data: {oops\n\n"], "other than a JSON object"),
        ([CUT], "cut"),
        ([b'data: {"choi'], "cut"),
        ([], "cut"),
        ([STALL], "stalled"),
    ],
)
def test_a_failure_in_mid_stream_keeps_the_partial_reply(ending, message):
    reply = Reply()
    with scripted([chunk("So far"), *ending]) as server, Endpoint(url=server.url) as endpoint:
        with pytest.raises(EngineError, match=message):
            for each in endpoint.stream("Hi", timeout=1 if ending == [STALL] else 60):
                reply.add(each)
        assert reply.text == "So far"


def test_a_cut_after_the_finish_reason_loses_nothing():
    with scripted([chunk("All", "stop"), CUT]) as server, Endpoint(url=server.url) as endpoint:
        assert endpoint.chat("Hi").finish_reason == "stop"


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response({"error": {"message": "Invalid API Key"}}, 401), r"401.*\$TOKENGLASS_API_KEY"),
        (Response({"error": "slow down"}, 429, {"Retry-After": "7"}), "429.*in 7 s"),
        (Response({"error": {"message": "Loading model"}}, 503), "503: Loading model"),
        (Response([b"<html>\nBad Gateway</html>"], 502), "502.*Bad Gateway"),
        (Response({}, 307, {"Location": "/elsewhere"}), "redirects are not followed"),
        (Response([b"<html>Welcome</html>"]), "other than a JSON object"),
        (Response({"status": "ok"}), "holds no reply"),
    ],
)
def test_refusals(response, message):
    with scripted(response) as server, Endpoint(url=server.url) as endpoint, pytest.raises(EngineError, match=message):
        endpoint.chat("Hi")


def test_unreachable():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with Endpoint(url=f"127.0.0.1:{deaf.getsockname()[1]}") as endpoint, pytest.raises(EngineError, match="reach"):
            endpoint.load()


def test_a_body_is_bounded(monkeypatch):
    monkeypatch.setattr(transport, "BODY_LIMIT", 1000)
    with scripted(stream(*"a" * 100)) as server, Endpoint(url=server.url) as endpoint:
        endpoint.load()
        with pytest.raises(EngineError, match="over the limit"):
            endpoint.chat("Hi")


@pytest.mark.parametrize("by_signal", [False, True])
@pytest.mark.parametrize("body", [STALL, [chunk("So far"), STALL]])
def test_cancel_during_a_stall_hangs_up(body, by_signal):
    with scripted(lambda _: body) as server, Endpoint(url=server.url) as endpoint:

        def cancel():
            server.stalled.wait()
            signal.raise_signal(signal.SIGINT) if by_signal else endpoint.cancel()

        before = signal.signal(signal.SIGINT, lambda *_: endpoint.cancel())
        threading.Thread(target=cancel, daemon=True).start()
        reply = endpoint.chat("Hi")
        signal.signal(signal.SIGINT, before)
        assert reply.finish_reason == "cancelled" and server.hung_up.wait(60)
        body = stream("Again")
        assert endpoint.chat("Hi").text == "Again"


def test_an_echoed_key_reaches_no_output_or_trace(monkeypatch, home):
    monkeypatch.setenv("TOKENGLASS_API_KEY", KEY)
    error = event({"error": {"message": f"bad key {KEY}"}}).replace(b"/", b"\\/")
    echo = [chunk(f"a {KEY} b "), *map(chunk, KEY), chunk(" sk"), error]
    with scripted(echo, models=[KEY]) as server:
        result = cli("run", "--url", server.url, "--json", "Hi")
    assert server.requests[-1][2]["Authorization"] == f"Bearer {KEY}"
    assert (result.returncode, result.json["text"]) == (3, "a [key] b [key] sk")
    assert result.stderr == "tokenglass: the server reported an error: bad key [key]\n"
    trace = next(home.glob("traces/*")).read_text()
    raw = "".join(json.loads(line).get("raw", "") for line in trace.splitlines())
    assert KEY not in trace + result.stdout and KEY.encode().hex() not in raw


@pytest.mark.parametrize("body", [{"error": KEY}, {"detail": [{"input": [KEY]}]}, [b"x" * 290 + KEY.encode()]])
def test_a_key_in_a_refusal_is_masked(body, monkeypatch):
    monkeypatch.setenv("TOKENGLASS_API_KEY", KEY)
    with scripted(Response(body, 401)) as server, Endpoint(url=server.url) as endpoint:
        with pytest.raises(EngineError) as error:
            endpoint.chat("Hi")
        assert KEY[:6] not in str(error.value)


@pytest.mark.parametrize(("url", "key"), [("http://me:{0}@{1}", ""), ("http://{1}?key={0}", ""), ("{1}", KEY + "\né")])
def test_credentials_that_would_leak_are_refused(url, key, monkeypatch):
    monkeypatch.setenv("TOKENGLASS_API_KEY", key)
    with scripted(stream("a")) as server, pytest.raises(InputError) as error:
        Endpoint(url=url.format(KEY, server.url.removeprefix("http://"))).load()
    assert KEY not in str(error.value) and not server.requests


def test_a_placeholder_key_changes_no_reply_and_no_error_about_something_else(monkeypatch):
    monkeypatch.setenv("TOKENGLASS_API_KEY", "anything")
    with scripted([chunk("Not anything else."), event({"error": "cannot load anything"})]) as server:
        found = cli("run", "--url", server.url, "--json", "Hi").json
    assert found["text"] == "Not anything else." and found["error"].endswith("cannot load anything")


@pytest.mark.parametrize("ending", ["abort", "error"])
def test_a_key_that_is_completed_by_a_failing_chunk_is_masked(ending, monkeypatch):
    monkeypatch.setenv("TOKENGLASS_API_KEY", KEY)
    first = event({"choices": [{"delta": {"content": KEY[:9]}}]})
    last = event({"choices": [{"delta": {"content": KEY[9:]}, "finish_reason": ending}]})
    with scripted([first, last]) as server:
        result = cli("run", "--url", server.url, "--json", "hi")
    assert (result.returncode, result.json["text"]) == (3, "[key]")
