"""Each rule of each API, with the official clients as the judge of what chokes or misleads a client."""

import copy
import json
from pathlib import Path

import pytest

from support import apis, cli, official
from support.apis import CALLS, TEXT
from support.server import DONE, Response, event, scripted, serve
from support.tapping import faults, recorded
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.saved_exchange import in_answer_to, read_request, read_response, scan_response

TEXT_APIS = (apis.chat, apis.responses, apis.messages, apis.ollama_chat)
DROP = object()


def change(reply, path, value, record=-1):
    """Puts a value at a dotted path of one record, given by its position or its type. DROP removes the field."""
    holder = reply.first(record) if isinstance(record, str) else reply.records[record]
    *steps, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    for step in steps:
        holder = holder[step]
    if value is DROP:
        del holder[last]
    else:
        holder[last] = value


def put(path, value, record=-1):
    return lambda reply: change(reply, path, value, record)


def without(kind):
    return lambda reply: reply.records.remove(reply.first(kind))


def every(path, value, among):
    def damage(reply):
        for position in among:
            change(reply, path, value, position)

    return damage


def cumulative(reply):
    so_far = ""
    for record in reply.records[1:-2]:
        so_far += record["choices"][0]["delta"]["content"]
        record["choices"][0]["delta"]["content"] = so_far


def finishing_early(reply):
    reply.records.insert(3, reply.records.pop(-2))


def usage_after_the_end_mark(reply):
    reply.records.insert(-1, DONE)


def joined(reply):
    reply.records[2] = event(reply.records[2])[:-1]


def unnamed_events(reply):
    reply.records[2] = event(reply.records[2])


def whole_for_a_stream(reply):
    reply.records = apis.chat(stream=False).records
    reply.framing = "whole"


def no_end_mark(reply):
    reply.records = [event(record) for record in reply.records]
    reply.framing = "lines"


def twice(position):
    return lambda reply: reply.records.insert(position, copy.deepcopy(reply.records[position]))


def calling(make, **options):
    return lambda: make("", CALLS, **options)


def whole(make):
    return lambda: make(stream=False)


CALL = "choices.0.delta.tool_calls.0"
# The official client fails on each of these, or reads another reply than it does from the sound response.
CHOKING = {
    "two calls at index 0": (calling(apis.chat), every(f"{CALL}.index", 0, [3, 4]), "tool_calls[].index"),
    "calls counted from 1": (calling(apis.chat), every(f"{CALL}.index", 2, [1, 2]), "tool_calls[].index"),
    "a call without an index": (calling(apis.chat), put(f"{CALL}.index", DROP, 2), "tool_calls[].index"),
    "a call without an id": (calling(apis.chat), put(f"{CALL}.id", DROP, 1), "tool_calls[].id"),
    "two calls with one id": (calling(apis.chat), put(f"{CALL}.id", "call_0", 3), "tool_calls[].id"),
    "an id in every piece": (calling(apis.chat), put(f"{CALL}.id", "call_0", 2), "tool_calls[].id"),
    "a name in every piece": (
        calling(apis.chat),
        put(f"{CALL}.function.name", "read", 2),
        "tool_calls[].function.name",
    ),
    "arguments that come again": (
        calling(apis.chat),
        put(f"{CALL}.function.arguments", json.dumps(CALLS[0][1]), 2),
        "tool_calls[].function.arguments",
    ),
    "one token for many words": (
        apis.chat,
        put("usage", {"prompt_tokens": 20, "completion_tokens": 1}),
        "usage.completion_tokens",
    ),
    "stop after a call": (calling(apis.chat), put("choices.0.finish_reason", "stop", -2), "finish_reason"),
    "no finish reason": (apis.chat, put("choices.0.finish_reason", None, -2), "finish_reason"),
    "a finish reason of its own": (apis.chat, put("choices.0.finish_reason", "eos", -2), "finish_reason"),
    "no usage": (apis.chat, lambda reply: reply.records.pop(), "usage"),
    "usage after the end mark": (apis.chat, usage_after_the_end_mark, "[DONE]"),
    "a prompt of no tokens": (
        apis.chat,
        put("usage", {"prompt_tokens": 0, "completion_tokens": 0}),
        "usage.prompt_tokens",
    ),
    "usage without choices": (apis.chat, put("choices", DROP), "choices"),
    "chunks called whole": (apis.chat, put("object", "chat.completion", 2), "object"),
    "a choice that was not asked for": (apis.chat, put("choices.0.index", 2, 2), "choices[].index"),
    "all of the text in each chunk": (apis.chat, cumulative, "delta.content"),
    "all of the text again": (apis.chat, put("choices.0.delta.content", TEXT, -2), "delta.content"),
    "no blank line": (apis.chat, joined, "data"),
    "a chunk that is no JSON": (apis.chat, lambda reply: reply.records.insert(2, b"data: {'a': 1}\n\n"), "data"),
    "half a character": (apis.chat, lambda reply: reply.records.insert(2, b'data: {"a": "\xe5"}\n\n'), "data"),
    "no stream": (apis.chat, whole_for_a_stream, "stream"),
    "arguments as an object": (
        calling(apis.chat, stream=False),
        put("choices.0.message.tool_calls.0.function.arguments", {"path": "a"}),
        "tool_calls[].function.arguments",
    ),
    "content as a list": (whole(apis.chat), put("choices.0.message.content", [{"text": TEXT}]), "message.content"),
    "a whole reply of no tokens": (
        whole(apis.chat),
        put("usage", {"prompt_tokens": 20, "completion_tokens": 0}),
        "usage.completion_tokens",
    ),
    "a whole reply without a reason": (whole(apis.chat), put("choices.0.finish_reason", DROP), "finish_reason"),
    "a completion without a reason": (apis.completions, put("choices.0.finish_reason", None), "finish_reason"),
    "no response.created": (apis.responses, without("created"), "response.created"),
    "no item before its text": (apis.responses, without("output_item.added"), "response.output_item.added"),
    "no part before its text": (apis.responses, without("content_part.added"), "response.content_part.added"),
    "no output_index": (apis.responses, put("output_index", DROP, "output_text.delta"), "output_index"),
    "no content_index": (apis.responses, put("content_index", DROP, "output_text.delta"), "content_index"),
    "one output_index twice": (apis.responses, twice(1), "output_index"),
    "no response.completed": (apis.responses, without("completed"), "response.completed"),
    "another id at the end": (apis.responses, put("response.id", "resp_2"), "response.id"),
    "a lost delta": (apis.responses, without("output_text.delta"), "text"),
    "an empty output at the end": (apis.responses, put("response.output", []), "output"),
    "another call_id at the end": (calling(apis.responses), put("item.call_id", "x", "item.done"), "item.call_id"),
    "a response of no tokens": (whole(apis.responses), put("usage", {"input_tokens": 0}), "usage.input_tokens"),
    "one call_id twice": (calling(apis.responses, stream=False), put("output.1.call_id", "call_0"), "call_id"),
    "no message_start": (apis.messages, without("message_start"), "message_start"),
    "no block before its text": (apis.messages, without("content_block_start"), "index"),
    "a delta for a block to come": (apis.messages, put("index", 1, "content_block_delta"), "index"),
    "a block without its text": (apis.messages, put("content_block.text", DROP, "block_start"), "content_block.text"),
    "text in a thinking block": (
        apis.messages,
        put("content_block", {"type": "thinking", "thinking": ""}, "block_start"),
        "delta.type",
    ),
    "an event without a name": (apis.messages, unnamed_events, "event"),
    "no usage at the end": (apis.messages, put("usage", DROP, "message_delta"), "usage"),
    "no stop_reason": (apis.messages, without("message_delta"), "stop_reason"),
    "end_turn after a call": (
        calling(apis.messages),
        put("delta.stop_reason", "end_turn", "message_delta"),
        "stop_reason",
    ),
    "OpenAI's stop_reason": (whole(apis.messages), put("stop_reason", "stop"), "stop_reason"),
    "a message of no tokens": (apis.messages, put("usage.output_tokens", 0, "message_delta"), "usage.output_tokens"),
    "input as a string": (
        calling(apis.messages, stream=False),
        put("content.0.input", '{"path": "a"}'),
        "content[].input",
    ),
    "never done": (apis.ollama_chat, lambda reply: reply.records.pop(), "done"),
    "no eval_count": (apis.ollama_chat, put("eval_count", DROP), "eval_count"),
    "a message without a role": (apis.ollama_chat, put("message.role", DROP, 0), "message.role"),
    "arguments as a string": (
        calling(apis.ollama_chat),
        put("message.tool_calls.0.function.arguments", '{"path": "a"}'),
        "tool_calls[].function.arguments",
    ),
}
# The specification forbids these, though the official client for Python reads past them.
FORBIDDEN = {
    "text after the finish reason": (apis.chat, finishing_early, "finish_reason"),
    "an id for each chunk": (apis.chat, put("id", "chatcmpl-2", 3), "id"),
    "a total that is not the sum": (apis.chat, put("usage.total_tokens", 9), "usage.total_tokens"),
    "no role": (apis.chat, put("choices.0.delta.role", DROP, 0), "delta.role"),
    "length for a whole reply": (apis.chat, put("choices.0.finish_reason", "length", -2), "finish_reason"),
    "max_tokens for a whole reply": (whole(apis.messages), put("stop_reason", "max_tokens"), "stop_reason"),
    "a stop sequence out of nowhere": (whole(apis.messages), put("stop_reason", "stop_sequence"), "stop_reason"),
    "more cached than read": (lambda: apis.chat(cached_tokens=500), lambda _: None, "cached_tokens"),
    "an item that is never done": (calling(apis.responses), without("item.done"), "response.output_item.done"),
    "a delta for another item": (apis.responses, put("item_id", "x", "output_text.delta"), "item_id"),
    "completed, but in progress": (apis.responses, put("response.status", "in_progress"), "status"),
    "no end mark": (apis.chat, no_end_mark, "[DONE]"),
    "a block that never stops": (apis.messages, without("content_block_stop"), "content_block_stop"),
    "no message_stop": (apis.messages, without("message_stop"), "message_stop"),
    "done before the end": (apis.ollama_chat, put("done", True, 2), "done"),
}


@pytest.fixture(scope="module")
def read_officially():
    with serve(None) as server:

        def read(reply):
            is_events = reply.wire()[0].startswith((b"data:", b"event:"))
            headers = {"Content-Type": "text/event-stream" if is_events else "application/json"}
            server.respond = lambda *_: Response(reply.wire(), headers=headers)
            return official.read(server.url, reply.path, reply.request)

        yield read


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("text", "calls"), [(TEXT, []), ("", CALLS), (TEXT, CALLS)])
@pytest.mark.parametrize("make", TEXT_APIS)
def test_a_sound_response_raises_nothing(read_officially, make, text, calls, stream):
    reply = make(text, calls, stream=stream)
    read = read_officially(reply)
    assert (read.text, [call[1:] for call in read.calls], read.tokens) == (text, calls, (20, 9))
    summary = recorded(reply)
    assert (summary.findings, summary.notices, summary.error) == ([], [], None)


@pytest.mark.parametrize("name", CHOKING)
def test_what_chokes_the_official_client_is_named(read_officially, name):
    make, damage, field = CHOKING[name]
    reply = make()
    sound = read_officially(reply)
    damage(reply)
    assert not isinstance(sound, Exception) and read_officially(reply) != sound
    assert ("protocol_violation", field) in faults(recorded(reply))


@pytest.mark.parametrize("name", FORBIDDEN)
def test_what_the_specification_forbids_is_named(name):
    make, damage, field = FORBIDDEN[name]
    reply = make()
    damage(reply)
    assert ("protocol_violation", field) in faults(recorded(reply))


def test_a_finding_quotes_the_chunk_as_it_was_sent_and_stays_in_the_trace():
    make, damage, _ = CHOKING["two calls at index 0"]
    reply = make()
    damage(reply)
    summary = recorded(reply)
    (finding,) = summary.findings
    assert finding["message"].endswith(f"Chunk 4: {json.dumps(reply.records[3])}")
    assert [vars(kept) for kept in traces.load(Path(summary.trace)).findings] == [finding]


def test_a_long_chunk_is_quoted_around_its_field():
    reply = apis.chat("Word upon word. " * 9 + "x" * 900, stream=False)
    change(reply, "usage", {"prompt_tokens": 0, "completion_tokens": 0})
    (message,) = [finding["message"] for finding in recorded(reply).findings if finding["field"]]
    assert '"usage": {"prompt_tokens": 0' in message and len(message) < 450


@pytest.mark.parametrize(("sent", "shown"), [(None, None), ("stop", "stop"), ("eos", "eos")])
def test_the_finish_reason_is_shown_as_it_was_sent(sent, shown):
    reply = apis.chat("", CALLS)
    change(reply, "choices.0.finish_reason", sent, -2)
    assert recorded(reply).finish_reason == shown


def test_stop_after_a_call_that_was_demanded_is_what_openai_sends():
    reply = apis.chat("", CALLS)
    change(reply, "choices.0.finish_reason", "stop", -2)
    assert recorded(reply, reply.request | {"tool_choice": "required"}).findings == []


@pytest.mark.parametrize(
    ("text", "limit", "is_untrue"),
    [
        ("The tide comes in twice a day and goes out", 40, True),
        ("The tide comes in twice a day, and the", 9, True),
        ("The tide comes in twice a day.", 40, False),
        ("Notes On Tides And Moons", 9, False),
    ],
)
def test_stop_at_the_limit_is_untrue_only_if_the_text_breaks_off(text, limit, is_untrue):
    reply = apis.chat(text)
    change(reply, "usage", {"prompt_tokens": 20, "completion_tokens": limit})
    summary = recorded(reply, reply.request | {"max_tokens": limit})
    assert faults(summary) == ([("protocol_violation", "finish_reason")] if is_untrue else [])
    assert "may have been cut" in summary.notices[0]


@pytest.mark.parametrize(
    ("text", "counts", "fields"),
    [(TEXT, (20, 9), {"max_tokens": 9}), (TEXT, (20, 128), {}), (TEXT, (503, 9), {}), (TEXT[:-5], (20, 9), {})],
)
def test_length_is_true_at_any_limit_that_a_server_may_have(text, counts, fields):
    reply = apis.chat(text)
    change(reply, "choices.0.finish_reason", "length", -2)
    change(reply, "usage", dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True)))
    assert recorded(reply, reply.request | fields).findings == []


def test_what_does_no_harm_is_a_notice():
    reply = apis.chat("", CALLS)
    change(reply, f"{CALL}.type", DROP, 1)
    summary = recorded(reply)
    assert summary.findings == [] and "`tool_calls[].type` is missing" in summary.notices[0]


def test_an_error_in_a_stream_excuses_what_never_came():
    reply = apis.chat()
    reply.records[3:] = [{"error": {"message": "out of memory"}}]
    summary = recorded(reply)
    assert summary.findings == [] and "out of memory" in summary.error


def scanned(reply, tmp_path, text=None):
    file = tmp_path / "request.json"
    file.write_text(json.dumps(reply.request))
    response = read_response(text or b"".join(reply.wire()).decode())
    request = read_request(file, response)
    return [(finding.kind, finding.field) for finding in scan_response(in_answer_to(response, request), request)]


@pytest.mark.parametrize(
    "name", ["two calls at index 0", "no usage", "a lost delta", "no usage at the end", "no eval_count"]
)
def test_scan_names_the_same(name, tmp_path):
    make, damage, field = CHOKING[name]
    reply = make()
    assert scanned(reply, tmp_path) == []
    damage(reply)
    assert scanned(reply, tmp_path)[0] == ("protocol_violation", field)


@pytest.mark.parametrize("make", TEXT_APIS)
def test_a_file_without_its_blank_lines_or_with_those_of_windows_is_sound(make, tmp_path):
    reply = make(TEXT, CALLS)
    text = b"".join(reply.wire()).decode()
    assert scanned(reply, tmp_path, text.replace("\n\n", "\n")) == []
    assert scanned(reply, tmp_path, text.replace("\n", "\r\n")) == []


def test_scan_judges_a_reply_that_is_only_numbers():
    reply = apis.chat("1, 2, 3")
    change(reply, "usage", {"prompt_tokens": 0})
    result = cli("scan", "-", "--json", stdin=b"".join(reply.wire()).decode())
    assert result.json["findings"][0]["field"] == "usage.prompt_tokens" and "token ids" not in result.stderr


def test_run_names_the_same_and_shows_the_servers_own_reason():
    reply = apis.chat()
    change(reply, "choices.0.finish_reason", None, -2)
    with scripted(reply.wire()) as server:
        result = cli("run", "--url", server.url, "--json", "Hi").json
    assert ([finding["field"] for finding in result["findings"]], result["text"]) == (["finish_reason"], TEXT)
    assert result["reported_finish_reason"] is None


def test_a_chunk_is_not_quoted_if_the_reply_spells_the_key(monkeypatch):
    monkeypatch.setenv("TOKENGLASS_API_KEY", "sk-0123456789 abcdefghij")
    reply = apis.chat("It is sk-0123456789 abcdefghij")
    change(reply, "id", "chatcmpl-2", 4)
    with scripted(reply.wire()) as server:
        result = cli("run", "--url", server.url, "--json", "Hi")
    assert result.json["findings"][0]["field"] == "id"
    assert "abcdefghij" not in result.stdout + Path(result.json["trace"]).read_text()
