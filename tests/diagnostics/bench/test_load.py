import asyncio
import re
import threading
from itertools import count

import httpx
import pytest

from support import cli
from support.server import DONE, Response, chunk, event, llama_server, scripted
from tokenglass.diagnostics.bench.load import _LoadClient, _LoadRequest
from tokenglass.diagnostics.bench.plan import Load
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings, ignore
from tokenglass.engine.events import Exchange


def reply(*texts):
    usage = {"choices": [], "usage": {"prompt_tokens": 140, "completion_tokens": len(texts)}}
    return [*map(chunk, texts), chunk(finish="length"), event(usage), DONE]


def mark(body):
    return "".join(re.findall(r"\d{4}-\d{4}", str(body["messages"])))


def load(server, *flags):
    return cli("bench", "--url", getattr(server, "url", server), *flags, "--json")


def test_that_many_requests_are_under_way_at_once_and_each_has_its_own_prompt():
    together = threading.Barrier(4, timeout=20)

    def answer(body):
        mark(body) and together.wait()
        return reply("Ticket ", mark(body), " it", " is")

    with scripted(answer) as server:
        result = load(server, "--concurrency", 4, "--num-prompts", 24)
    (row,) = result.json
    assert (result.returncode, row["completed"], row["failed"], row["marks_echoed"]) == (0, 24, 0, 24)
    assert (row["total_input_tokens"], row["total_output_tokens"], row["crosstalk"]) == (24 * 140, 96, [])
    assert row["output_throughput"] == pytest.approx(96 / row["duration"]) == row["avg_ts"]
    assert row["ttft_ms"]["median"] < row["e2el_ms"]["p95"] and len(row["samples"]["gaps"]) == 72
    assert len({body["messages"][0]["content"][:20] for _, body, _ in server.requests if body and mark(body)}) == 24


def test_failures_garbage_and_another_clients_text_are_found():
    marks = []
    number = count()

    def answer(body):
        marks.append(mark(body))
        odd = {3: Response({"error": "no slot"}, 503), 5: reply("Ticket ", "".join(marks[2:3]))}
        return (odd | {7: reply(*"TheĠlatestĠnewsĠisĠgoodĊĊInĠshort")}).get(next(number), reply("Fine", "."))

    with scripted(answer) as server:
        result = load(server, "--request-rate", 200, "--concurrency", 1, "--num-prompts", 8)
    (row,) = result.json
    assert (result.returncode, row["completed"], row["failed"]) == (1, 7, 1) and "no slot" in result.stderr
    assert "1 of 8 requests failed" in result.stderr
    assert row["findings"] == {"crosstalk": 1, "marker_leak": 1} and "reached another" in result.stderr
    assert [(each["mark"], each["other"]) for each in row["crosstalk"]] == [(marks[5], marks[2])]


def test_a_tapped_session_is_replayed():
    with scripted(reply("a", "b")) as server:
        with Tap(Settings(url=server.url), 0) as tap:
            for text in ("first", "second"):
                body = {"model": "tiny", "stream": True, "messages": [{"role": "user", "content": text}]}
                httpx.post(f"{tap.url}/v1/chat/completions", json=body, trust_env=False)
        (row,) = load(server, "--replay", "all", "--num-prompts", 4).json
    sent = [body["messages"][0]["content"] for _, body, _ in server.requests[-4:]]
    assert [text.split()[-1] for text in sent] == ["first", "second"] * 2 and len({*sent}) == row["completed"] == 4


def test_a_replayed_ticket_goes_before_a_system_prompt_that_is_a_list_of_blocks():
    def answer(body):
        message = {"content": [{"type": "text", "text": "Fine."}], "stop_reason": "end_turn"}
        return message if "system" in body else reply("a", "b")  # the benchmark first checks the server by a chat

    system = [{"type": "text", "text": "Be kind."}]
    with scripted(answer) as server:
        with Tap(Settings(url=server.url), 0) as tap:
            body = {"model": "tiny", "system": system, "messages": [{"role": "user", "content": "Hi"}]}
            httpx.post(f"{tap.url}/v1/messages", json=body, trust_env=False)
        result = load(server, "--replay", "all", "--num-prompts", 1)
    assert result.returncode == 0, result.stderr
    sent = [body for path, body, _ in server.requests if path == "/v1/messages"][-1]
    assert sent["system"][0]["text"].startswith("Ticket ") and sent["messages"] == body["messages"]


def test_a_real_server_under_load(tiny):
    with llama_server(tiny(), "-np", 4, "-c", 2048, threads=1) as url:
        rows = load(url, "--concurrency", "1,4", "--num-prompts", 8, "-p", 40, "-n", 10, "--logit-bias", "97+50").json
    assert [(row["concurrency"], row["failed"], row["total_output_tokens"]) for row in rows] == [(1, 0, 80), (4, 0, 80)]


@pytest.mark.parametrize("flags", [("--concurrency", 0), ("--request-rate", "nan"), ("--replay", "all")])
def test_a_bad_load_is_refused(flags):
    result = load("http://127.0.0.1:1", *flags)
    assert result.returncode == 2 and flags[0] in result.stderr


def test_a_response_over_the_limit_is_not_called_a_stall(monkeypatch):
    monkeypatch.setattr("tokenglass.diagnostics.bench.load.BODY_LIMIT", 10)
    exchange = Exchange("/v1/chat/completions", {"messages": [], "stream": True}, streamed=True)
    request = _LoadRequest("1234-5678", exchange)
    with scripted(lambda body: reply("The", " sea")) as server:
        one_request = Load(concurrency=1, rate=None, requests=1)
        client = _LoadClient(server.url.removesuffix("/v1"), one_request, Settings(), ignore)
        asyncio.run(client.send_all([request]))
    assert "over the limit" in request.error
