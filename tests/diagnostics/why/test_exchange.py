"""`why` on what a server did with an exchange: the faults that one shows, and those that take a probe."""

import json
import zlib
from itertools import count
from pathlib import Path

import pytest

from support import apis
from support.apis import CALLS, TEXT
from support.server import Response, scripted
from support.tapping import recorded
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.why import explain
from tokenglass.engine.remote.endpoint import Endpoint

ANSWER = "The tide comes in twice a day, and goes out again as the Moon and the Sun pull at the sea."
WORDS = ANSWER.split()
CHAT = [
    {"role": "system", "content": "You are brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Good day."},
    {"role": "system", "content": "Now you are a sailor."},
    {"role": "user", "content": "Tell me of the tide."},
]
DRAWS = count()


def served(body, fault=None):
    """The reply of a server that counts a token for each word, and that has one of the faults tested for here."""
    messages = body["messages"]
    if fault == "drops later system messages":
        messages = messages[:1] + [message for message in messages[1:] if message["role"] != "system"]
    if fault == "drops results":
        messages = [message for message in messages if message["role"] != "tool"]
    prompt_tokens = len(json.dumps([messages, None if fault == "drops tools" else body.get("tools")]).split())
    is_drawn = fault == "ignores the temperature" or body.get("temperature", 0) > 0
    seed = next(DRAWS) if fault == "ignores the seed" or "seed" not in body else body["seed"]
    words = [f"Draw{seed}:", *WORDS] if is_drawn else WORDS
    limit = body.get("max_tokens", len(words))
    text = " ".join(words[:limit])
    if fault == "loses the end of a stream" and body.get("stream") and limit >= len(words):
        text = text.removesuffix(" at the sea.") + "."
    calls = CALLS[:1] if body.get("tools") and fault != "drops tools" else []
    reply = apis.chat("" if calls else text, calls, stream=bool(body.get("stream")), prompt_tokens=prompt_tokens)
    reply.records[-1]["usage"] = {"prompt_tokens": prompt_tokens, "completion_tokens": min(limit, len(words))}
    if limit < len(words) and fault != "hides cuts":
        reply.records[-2 if body.get("stream") else -1]["choices"][0]["finish_reason"] = "length"
    if fault == "counts nothing":
        reply.records[-1]["usage"] = {"prompt_tokens": 0, "completion_tokens": 0}
    return reply


def why(answer, body):
    """The verdict on a tapped exchange with a server that gives `answer(body)`."""
    with scripted(lambda body: answer(body).wire(), models=["m"]) as server, Endpoint(url=server.url) as endpoint:
        summary = recorded(answer(body), body, server.url)
        return explain(endpoint, traces.load(Path(summary.trace)))


def asking(**fields):
    return {"model": "m", "messages": CHAT, **fields}


STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
TOOLS = apis.chat("", CALLS).request["tools"]
ROUND = [
    {
        "role": "assistant",
        "tool_calls": [{"id": "c", "function": {"name": "read", "arguments": '{"path": "notes.md"}'}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "No such file"},
]
CASES = [
    ("ignores the seed", asking(seed=7, temperature=1), "seed", "seed"),
    ("ignores the temperature", asking(temperature=0), "seed", "temperature"),
    ("drops later system messages", asking(), "delivery", None),
    ("drops tools", asking(tools=TOOLS), "delivery", None),
    ("drops results", asking(tools=TOOLS, messages=CHAT + ROUND), "delivery", None),
    ("loses the end of a stream", asking(**STREAMED), "streaming", "stream"),
    ("hides cuts", asking(max_tokens=3), "protocol", "finish_reason"),
    ("counts nothing", asking(), "protocol", "usage.prompt_tokens"),
]


@pytest.mark.parametrize(("fault", "body", "cause", "setting"), CASES)
def test_a_fault_of_the_server_is_named_and_a_sound_server_is_healthy(fault, body, cause, setting):
    found = why(lambda body: served(body, fault), body)
    assert (found.verdict, found.cause, found.setting) == ("server", cause, setting), found.summary
    sound = why(served, body)
    assert (sound.verdict, sound.flaws) == ("healthy", []), sound.summary
    assert cause in sound.ruled_out or cause == "protocol"


@pytest.mark.parametrize(("applies_it", "verdict"), [(False, "server"), (True, "healthy")])
def test_a_penalty_that_the_request_relies_on(applies_it, verdict):
    def answer(body):
        is_penalised = applies_it and (body.get("frequency_penalty") or body.get("presence_penalty"))
        return apis.chat(
            TEXT if is_penalised else "One" + " apple," * 7 + " and done.", stream=bool(body.get("stream"))
        )

    found = why(answer, asking(frequency_penalty=0.5))
    assert (found.verdict, found.cause == "penalties", "penalties" in found.ruled_out) == (
        verdict,
        not applies_it,
        applies_it,
    )


def test_a_lost_message_is_named():
    found = why(lambda body: served(body, "drops later system messages"), asking())
    assert found.summary.startswith("The model never sees system message 2 of 2.")


def test_a_server_whose_count_never_changes_loses_no_message():
    found = why(lambda body: apis.chat(stream=False), asking())
    assert (found.verdict, "delivery" in found.not_tested) == ("healthy", True)


def test_a_reply_that_ends_by_itself_on_its_last_token_is_healthy():
    found = why(served, asking(max_tokens=len(WORDS)))
    assert (found.verdict, "protocol" in found.ruled_out) == ("healthy", True)


def test_a_loop_of_calls_is_laid_on_a_server_only_if_that_drops_the_results():
    body = asking(tools=TOOLS, messages=CHAT + ROUND * 3, temperature=0)
    dropping = why(lambda body: served(body, "drops results"), body)
    assert (dropping.symptom, dropping.verdict) == (["call_loop"], "server")
    sound = why(served, body)
    assert (sound.symptom, "delivery" in sound.ruled_out) == (["call_loop"], True)
    assert sound.verdict in ("model", "inconclusive")


def test_a_violation_that_does_not_come_again_is_still_the_servers():
    numbers = count()
    found = why(lambda body: served(body, None if next(numbers) else "counts nothing"), asking())
    assert (found.verdict, "did not come again in 3" in found.summary) == ("server", True)


def test_a_violation_beside_a_fault_in_the_text_spoils_no_trial():
    def answer(body):
        reply = served(body, "counts nothing")
        if body.get("presence_penalty"):
            reply.records[0]["choices"][0]["message"]["content"] = " again" * 90
        return reply

    found = why(answer, asking(presence_penalty=-2, temperature=0))
    assert (found.verdict, found.setting) == ("sampling", "presence_penalty")
    assert found.symptom == ["repetition", "protocol_violation"] and "`usage.prompt_tokens` is 0" in found.flaws[0]


def test_a_loop_after_a_stop_string_is_laid_on_the_stop_string():
    found = why(lambda body: apis.chat("Fine. END" + " again" * 90, stream=False), asking(stop="END"))
    assert (found.verdict, found.cause) == ("server", "ignored_setting")


def test_a_violation_is_the_servers_even_without_its_key():
    with scripted(Response({"error": "no key"}, 401), models=["m"]) as server, Endpoint(url=server.url) as endpoint:
        reply = apis.chat()
        reply.records[-1]["usage"]["total_tokens"] = 1
        found = explain(endpoint, traces.load(Path(recorded(reply, reply.request | {"seed": 1}, server.url).trace)))
    assert (found.verdict, found.cause) == ("server", "protocol") and "TOKENGLASS_API_KEY" in found.reasons["seed"]


def test_a_reply_that_begins_with_its_stop_string():
    def answer(body):
        text = "Yes." if body["messages"][-1] != CHAT[-1] else TEXT  # any other wording begins otherwise
        reply = apis.chat(text.partition("The")[0] if body.get("stop") else text, stream=False)
        reply.records[0]["usage"] = {"prompt_tokens": 20, "completion_tokens": 2}
        return reply

    found = why(answer, asking(stop=["The"], temperature=0))
    assert (found.verdict, found.setting, "begins with" in found.summary) == ("sampling", "stop", True)


def test_text_that_a_violation_garbles_is_not_the_fault():
    def answer(body):
        reply = apis.chat()
        for index, record in enumerate(reply.records[:-2]):
            record["choices"][0]["index"] = index
        return reply

    found = why(answer, asking(**STREAMED))
    assert (found.cause, found.setting, found.flaws) == ("protocol", "choices[].index", [])


def test_a_vector_that_is_not_finite():
    found = why(lambda body: apis.embeddings([[None, 1]], "a"), {"model": "m", "input": "a"})
    assert (found.symptom, found.verdict, found.cause, found.ruled_out) == (["non_finite"], "server", "vectors", [])


def test_a_stream_that_just_ends_is_a_violation_and_no_cut_connection():
    def answer(body):
        reply = apis.responses(stream=bool(body.get("stream")))
        if body.get("stream"):
            reply.records.pop()
        return reply

    found = why(answer, apis.responses().request)
    assert (found.verdict, found.cause, found.setting) == ("server", "protocol", "response.completed")


def test_the_smallest_request_keeps_the_setting_that_is_ignored():
    found = why(served, asking(stop=["twice"], top_p=0.5, user="someone"))
    assert (found.verdict, found.cause, found.setting) == ("server", "ignored_setting", "stop")
    smallest = found.evidence["smallest_request"]
    assert smallest["stop"] == ["twice"] and len(smallest["messages"]) == 1 and "top_p" not in smallest


@pytest.mark.parametrize(("always", "verdict"), [(True, "server"), (False, "inconclusive")])
def test_an_answer_in_the_reasoning_is_the_parsers_only_if_every_answer_is(always, verdict):
    def answer(body):
        reply = apis.chat(stream=False)
        if always or len(body["messages"]) > 1:
            reply.records[0]["choices"][0]["message"] |= {"content": "", "reasoning_content": TEXT}
        return reply

    found = why(answer, asking())
    assert found.symptom == ["empty_reply"] and (found.cause == "parser") == always
    assert found.verdict in (verdict, "model") and (found.verdict == "server") == always


def embedder(read):
    """A server whose vector for a text depends only on `read(text)`."""

    def answer(body):
        texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
        return apis.embeddings([[zlib.crc32(read(text).encode()), 0] for text in texts], texts)

    return answer


SHARED_START = "The minutes of the meeting, as agreed by all: "


@pytest.mark.parametrize(
    ("read", "texts", "verdict", "setting"),
    [
        (str, ["One text.", "Another."], "healthy", None),
        (lambda text: "", ["One text.", "Another."], "server", None),
        (lambda text: "x", ["One text.", "Another."], "server", None),
        (lambda text: text[:20], [f"{SHARED_START}yes", f"{SHARED_START}no"], "server", "context"),
        (lambda text: text if text.isascii() else "unknown", ["猫", "犬"], "inconclusive", None),
    ],
)
def test_bad_vectors(read, texts, verdict, setting):
    found = why(embedder(read), {"model": "m", "input": texts})
    assert (found.verdict, found.setting) == (verdict, setting), found.summary


def test_the_shared_exchanges(shared_data):
    verdicts = []
    for case in map(json.loads, (shared_data / "exchanges.jsonl").read_text().splitlines()):
        exchange = case["exchanges"][-1]
        reply = apis.Reply(exchange["path"], exchange["request"], [exchange["response"].encode()], "whole")
        found = why(lambda _, reply=reply: reply, exchange["request"])
        verdicts.append((found.verdict, found.cause))
    causes = ["protocol", "ignored_setting", "protocol", "protocol", "vectors", "parser"]
    assert verdicts == [*(("server", cause) for cause in causes), ("healthy", None), ("healthy", None)]


def doctor(damage=None, damaged_path=None):
    """The results of the `protocol` group, on a server that has every API but Ollama's."""
    makers = {"/v1/chat/completions": apis.chat, "/v1/responses": apis.responses, "/v1/messages": apis.messages}

    def respond(path, body):
        if path == "/v1/models":
            return {"data": [{"id": "m"}]}
        if path == "/v1/embeddings":
            reply = embedder(str)(body)
        elif path == "/v1/completions":
            reply = apis.completions("Yes.", stream=body["stream"])
        elif path in makers:
            calls = [("get_weather", {"city": city}) for city in ("Paris", "Oslo")] if "tools" in body else []
            reply = makers[path]("Yes.", calls, stream=body["stream"])
        else:
            return Response({"error": "not found"}, 404)
        if path == damaged_path:
            damage(reply)
        return reply.wire()

    with scripted(None) as server, Endpoint(url=server.url) as endpoint:
        server.respond = respond
        return {result.id: result for result in examine(endpoint, endpoint.settings, ["protocol"])}


def test_the_doctor_passes_a_sound_server():
    statuses = {id: result.status for id, result in doctor().items()}
    assert statuses.pop("protocol.native") == "skip" and set(statuses.values()) == {"pass"} and len(statuses) == 6


def no_counts(reply):
    holder = next(record for record in reversed(reply.records) if "usage" in record.get("response", record))
    usage = holder.get("response", holder)["usage"]
    usage.update(dict.fromkeys(usage, 0))


def one_index(reply):
    for record in reply.records:
        for choice in record["choices"]:
            for call in choice.get("delta", {}).get("tool_calls", ()):
                call["index"] = 0


@pytest.mark.parametrize(
    ("damage", "path", "expected"),
    [
        (no_counts, "/v1/chat/completions", {"protocol.chat": "fail", "protocol.tool_calls": "fail"}),
        (one_index, "/v1/chat/completions", {"protocol.tool_calls": "fail"}),
        (no_counts, "/v1/completions", {"protocol.completions": "warn"}),
        (no_counts, "/v1/responses", {"protocol.responses": "warn"}),
        (no_counts, "/v1/messages", {"protocol.messages": "warn"}),
        (
            lambda reply: reply.records[0]["data"][0].update(embedding=[0, 0]),
            "/v1/embeddings",
            {"protocol.embeddings": "fail"},
        ),
    ],
)
def test_the_doctor_names_the_api_that_is_broken(damage, path, expected):
    results = doctor(damage, path)
    assert {id: result.status for id, result in results.items() if result.status in ("fail", "warn")} == expected
    assert all(path in result.reproduce for result in results.values() if result.status == "fail")
