"""Settings that a reply shows were ignored, bad vectors, and an agent's loop."""

import base64
import json
import struct

import pytest

from support import apis, cli
from support.apis import CALLS, TEXT
from support.server import scripted
from support.tapping import faults, recorded

LONG = "The tide comes in twice a day, and then goes out again, as the Moon and the Sun pull at the sea."
STOPS = [
    (apis.chat, {"stop": "twice"}),
    (apis.completions, {"stop": ["never", "twice"]}),
    (apis.messages, {"stop_sequences": ["twice"]}),
    (apis.ollama_chat, {"options": {"stop": ["twice"]}}),
]
LIMITS = [
    (apis.chat, lambda limit: {"max_tokens": limit}, "max_tokens"),
    (apis.chat, lambda limit: {"max_completion_tokens": limit}, "max_completion_tokens"),
    (apis.responses, lambda limit: {"max_output_tokens": limit}, "max_output_tokens"),
    (apis.messages, lambda limit: {"max_tokens": limit}, "max_tokens"),
    (apis.ollama_chat, lambda limit: {"options": {"num_predict": limit}}, "num_predict"),
]


def judged(reply, **fields):
    return faults(recorded(reply, reply.request | fields))


@pytest.mark.parametrize(("make", "fields"), STOPS)
def test_a_stop_string_in_the_reply(make, fields):
    assert judged(make(), **fields) == [("ignored_setting", "stop")]
    assert judged(make("The tide comes in."), **fields) == []


@pytest.mark.parametrize(
    "fields",
    [{"include_stop_str_in_output": True}, {"messages": [*apis.QUESTION, {"role": "assistant", "content": TEXT[:23]}]}],
)
def test_a_stop_string_that_was_asked_for_or_given(fields):
    assert judged(apis.chat(), stop="twice", **fields) == []


@pytest.mark.parametrize(("flags", "field"), [(("--stop", "twice"), "stop"), (("-n", 2), "max_tokens")])
def test_run_finds_a_setting_of_its_own_ignored(flags, field):
    with scripted(apis.chat().wire()) as server:
        findings = cli("run", "--url", server.url, *flags, "--json", "Hi").json["findings"]
    assert [(finding["kind"], finding["field"]) for finding in findings] == [("ignored_setting", field)]


def test_scan_finds_a_stop_string_in_plain_text(tmp_path):
    request = tmp_path / "request.json"
    request.write_text(json.dumps({"messages": apis.QUESTION, "stop": ["twice"]}))
    (finding,) = cli("scan", "-", "--request", request, "--json", stdin=TEXT).json["findings"]
    assert (finding["kind"], TEXT[finding["start"] :]) == ("ignored_setting", "twice a day.")


@pytest.mark.parametrize(("make", "limited", "field"), LIMITS)
def test_a_reply_past_its_limit(make, limited, field):
    assert judged(make(), **limited(4)) == [("ignored_setting", field)]
    assert judged(make(), **limited(apis.REPLY_TOKENS - 1)) == []  # it may have finished a character


def test_a_reply_past_its_limit_that_nobody_counted():
    reply = apis.completions(LONG)
    del reply.records[-1]["usage"]
    assert (judged(reply, max_tokens=8), judged(reply, max_tokens=22)) == ([("ignored_setting", "max_tokens")], [])


@pytest.mark.parametrize(
    ("make", "calls", "choice", "is_obeyed"),
    [
        (apis.chat, [], "required", False),
        (apis.chat, CALLS, "required", True),
        (apis.chat, CALLS, "none", False),
        (apis.chat, [], "none", True),
        (apis.responses, [], {"type": "function", "name": "read"}, False),
        (apis.responses, CALLS, {"type": "function", "name": "write"}, False),
        (apis.messages, [], {"type": "any"}, False),
        (apis.messages, CALLS, {"type": "none"}, False),
        (apis.messages, [], {"type": "auto"}, True),
    ],
)
def test_a_tool_choice(make, calls, choice, is_obeyed):
    tools = make("", CALLS).request["tools"]
    expected = [] if is_obeyed else [("ignored_setting", "tool_choice")]
    assert judged(make(TEXT, calls), tools=tools, tool_choice=choice) == expected


def test_a_tool_that_the_server_runs_meets_a_tool_choice_unseen():
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert judged(apis.messages(), tools=[search], tool_choice={"type": "tool", "name": "web_search"}) == []
    assert judged(apis.responses(), tools=[{"type": "web_search"}], tool_choice="required") == []


def test_calls_that_must_come_singly_and_replies_that_must_come_in_numbers():
    assert judged(apis.chat("", CALLS), parallel_tool_calls=False) == [("ignored_setting", "parallel_tool_calls")]
    assert judged(apis.chat("", CALLS[:1]), parallel_tool_calls=False) == []
    assert judged(apis.chat(), n=2) == [("ignored_setting", "n")]


TEXTS = ["The boiler needs a service.", "Invoices are due on Friday."]
PACKED_ZEROS = base64.b64encode(struct.pack("<2f", 0, 0)).decode()


@pytest.mark.parametrize(
    ("vectors", "texts", "fields", "expected"),
    [
        ([[0.6, 0.8], [0.8, 0.6]], TEXTS, {"dimensions": 2}, []),
        ([[0.6, 0.8], [0.0, 0.0]], TEXTS, {}, [("bad_vector", "zero")]),
        ([PACKED_ZEROS], TEXTS[0], {}, [("bad_vector", "zero")]),
        ([[0.6, 0.8], [1.0]], TEXTS, {}, [("bad_vector", "width")]),
        ([[0.6, 0.8]], TEXTS[0], {"dimensions": 1}, [("bad_vector", "width")]),
        ([[0.6, 0.8], [0.6, 0.8]], TEXTS, {}, [("bad_vector", "same")]),
        ([[0.6, 0.8], [0.6, 0.8]], ["Café  au lait 🙂", "cafe au lait 🙃"], {}, []),
        ([[0.6, 0.8]], [4, 5, 6], {}, []),
        ([[0.6, 0.8]], TEXTS, {}, [("protocol_violation", "data")]),
    ],
)
def test_vectors(vectors, texts, fields, expected):
    assert judged(apis.embeddings(vectors, texts), **fields) == expected


def test_vectors_against_earlier_ones():
    assert judged(apis.embeddings([[0.6, 0.8]], TEXTS[0])) == []
    assert judged(apis.embeddings([[0.6, 0.8]], TEXTS[0])) == []
    assert judged(apis.embeddings([[0.6, 0.8]], TEXTS[1])) == [("bad_vector", "same")]
    assert judged(apis.embeddings([[1.0]], TEXTS[1]), model="another") == []
    assert judged(apis.embeddings([[0.6, 0.0, 0.8]], TEXTS[1])) == [("bad_vector", "width")]


@pytest.mark.parametrize(
    ("path", "asked", "answer"),
    [
        ("/api/embed", {"input": TEXTS[:1]}, {"embeddings": [[0, 0]]}),
        ("/api/embeddings", {"prompt": "a"}, {"embedding": [0]}),
    ],
)
def test_ollamas_own_embeddings(path, asked, answer):
    assert faults(recorded(apis.Reply(path, asked, [answer], "whole"))) == [("bad_vector", "zero")]


@pytest.mark.parametrize(("second", "expected"), [([0.6, 0.8], ["bad_vector"]), ([0.8, 0.6], [])])
def test_embed_names_a_server_that_gives_unlike_texts_one_vector(second, expected):
    with scripted(apis.embeddings([[0.6, 0.8], second], TEXTS).records[0]) as server:
        result = cli("embed", "--url", server.url, "--text", TEXTS[0], "--text", TEXTS[1], "--json")
    assert [finding["kind"] for finding in result.json["findings"]] == expected


def chat_round(number, name, arguments, result):
    call = {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": f"Try {number}.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{number}", "content": result},
    ]


def responses_round(number, name, arguments, result):
    return [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": f"Try {number}."}]},
        {"type": "function_call", "call_id": f"c{number}", "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": f"c{number}", "output": result},
    ]


def messages_round(number, name, arguments, result):
    answer = {"type": "tool_result", "tool_use_id": f"c{number}", "content": result}
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": f"c{number}", "name": name, "input": arguments}]},
        {"role": "user", "content": [answer, {"type": "text", "text": f"<reminder>Number {number}.</reminder>"}]},
    ]


NOTES = (*CALLS[0], "No such file")
TODO = (*CALLS[1], "No such file")
SLEEP = ("read", {"path": "sleep 5; cat log"}, "Running")


@pytest.mark.parametrize(
    ("rounds", "loops"),
    [
        ([NOTES] * 3, True),
        ([TODO, NOTES, NOTES, NOTES], True),
        ([NOTES, TODO] * 3, True),
        ([NOTES] * 2, False),
        ([TODO] * 5, False),
        ([(*CALLS[0], f"{share}% done") for share in range(6)], False),
        ([NOTES, NOTES, TODO, NOTES], False),
        ([(*CALLS[0], "The job is still running.")] * 5, False),
        ([(*CALLS[0], "OK")] * 5, False),
        ([(*CALLS[0], [{"type": "image", "source": {}}])] * 5, False),
    ],
)
@pytest.mark.parametrize(
    ("make", "make_round", "key"),
    [
        (apis.chat, chat_round, "messages"),
        (apis.responses, responses_round, "input"),
        (apis.messages, messages_round, "messages"),
    ],
)
def test_an_agent_that_goes_round(make, make_round, key, rounds, loops):
    turns = [turn for number, round in enumerate(rounds) for turn in make_round(number, *round)]
    reply = make("", CALLS[:1], prompt_tokens=300)
    assert judged(reply, **{key: [*apis.QUESTION, *turns]}) == ([("call_loop", None)] if loops else [])


@pytest.mark.parametrize(("count", "loops"), [(5, False), (10, True)])
def test_an_agent_may_wait_for_longer(count, loops):
    turns = [turn for number in range(count) for turn in chat_round(number, *SLEEP)]
    reply = apis.chat("", [SLEEP[:2]], prompt_tokens=300)
    assert bool(judged(reply, messages=[*apis.QUESTION, *turns])) == loops


def test_a_call_that_the_user_asks_for_each_time_is_no_loop():
    turn = [*apis.QUESTION, *chat_round(0, *NOTES)]
    assert judged(apis.chat("", CALLS[:1], prompt_tokens=300), messages=turn * 4 + apis.QUESTION) == []
