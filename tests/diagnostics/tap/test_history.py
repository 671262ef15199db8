"""Agents' traffic in the shapes that real ones have, with text of our own: conversations, cache misses and cuts."""

import json

import pytest

from support import apis
from support.server import serve
from support.tapping import faults, recorded

RULES = "You are an agent that works on the files of a project. Read a file before you change it. " * 3
TITLE_RULES = "Give each thread a short name. Put out nothing else."
LLAMA_ID = "0a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P"


def turn(role, text):
    return {"role": role, "content": text}


def chat(system, *texts, tokens=(400, 0), reply="The notes are about the boiler."):
    """Sends a conversation whose texts are the user's and the assistant's in turn."""
    messages = [turn(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]
    answer = apis.chat(reply, prompt_tokens=tokens[0], cached_tokens=tokens[1])
    return recorded(answer, answer.request | {"messages": [turn("system", system), *messages]})


def test_a_title_request_and_a_new_conversation_are_no_misses():
    summaries = [
        chat(TITLE_RULES, "Read the notes.", tokens=(30, 0), reply="Notes"),
        chat(RULES, "Read the notes."),
        chat(TITLE_RULES, "Fix the build.", tokens=(30, 12), reply="Build"),
        chat(RULES, "Fix the build.", tokens=(400, 60), reply="It is fixed, and the tests pass."),
        chat(RULES, "Read the notes.", "The notes are about the boiler.", "And then?", tokens=(430, 400)),
    ]
    assert [summary.conversation for summary in summaries] == [1, 2, 3, 4, 2]
    assert [summary.notices for summary in summaries] == [[]] * 5


def test_a_title_request_that_quotes_the_conversation_is_no_miss():
    chat(RULES, "Read the notes.")
    title = chat(TITLE_RULES, "Read the notes.", "The notes are about the boiler.", "Name this.", tokens=(50, 0))
    assert (title.conversation, title.cache_miss) == (2, None)


def test_a_reminder_that_moves_to_the_last_message_keeps_its_conversation():
    """As aider sends it, after examples that every conversation has."""
    examples = ("Change the greeting.", "Ok.", "Here are the files.", "Ok.")
    first = chat(RULES, *examples, "Read the notes.\n\nMind the format.")
    other = chat(RULES, *examples, "Fix the build.\n\nMind the format.", tokens=(400, 300), reply="It is fixed.")
    texts = ("Read the notes.", "The notes are about the boiler.", "And then?\n\nMind the format.")
    second = chat(RULES, *examples, *texts, tokens=(430, 390))
    assert (first.conversation, other.conversation, second.conversation) == (1, 2, 1)
    assert other.notices == second.notices == []


def test_prompts_with_the_same_examples_are_no_conversation():
    examples = ("It broke.", "negative", "It works.", "positive")
    chat(RULES, *examples, "It is fine.", reply="positive")
    assert chat(RULES, *examples, "It is slow.", tokens=(400, 130), reply="negative").conversation == 2


@pytest.mark.parametrize(
    ("make", "fields", "reason"),
    [
        (apis.chat, {"tool_choice": "none"}, "the tool choice"),
        (apis.ollama_chat, {"options": {"num_ctx": 9000}}, "loaded again"),
    ],
)
def test_a_field_that_changes_the_prompt_or_the_cache_is_the_miss_and_no_cut(make, fields, reason):
    first = make(prompt_tokens=300)
    recorded(first)
    second = make(prompt_tokens=60, cached_tokens=5)
    summary = recorded(second, second.request | {"messages": [*apis.QUESTION, *NEXT_TURN], **fields})
    assert summary.findings == [] and reason in summary.cache_miss


def test_a_miss_says_what_it_cost():
    chat(f"It is 12:01. {RULES}", "Read the notes.")
    answer = apis.chat(prompt_tokens=520)
    answer.records[-1]["timings"] = {"prompt_n": 500, "cache_n": 20, "prompt_ms": 5000}
    messages = [turn("system", f"It is 12:02. {RULES}"), turn("user", "Read the notes.")]
    summary = recorded(
        answer, answer.request | {"messages": [*messages, turn("assistant", "Ok."), turn("user", "On.")]}
    )
    assert (summary.miss_tokens, summary.miss_ms, summary.prompt_ms) == (380, 3800, 5000)
    assert summary.notices[0].endswith("That cost 380 tokens, about 3.8 s.")


def test_a_miss_that_the_server_does_not_count_is_given_no_cost():
    chat(f"It is 12:01. {RULES}", "Read the notes.", tokens=(400, None))
    summary = chat(f"It is 12:02. {RULES}", "Read the notes.", tokens=(400, None))
    assert summary.cache_miss and (summary.miss_tokens, summary.miss_ms) == (None, None)


def with_billing_line(value, status, cached_tokens, reply_id="msg_1"):
    """As Claude Code sends it: a first block of the system prompt that changes with every request."""
    line = f"x-anthropic-billing-header: cc_version=2.1.9; cc_entrypoint=cli; cch={value};"
    system = [{"type": "text", "text": line}, {"type": "text", "text": f"{RULES} The tree is {status}."}]
    answer = apis.messages(prompt_tokens=900, cached_tokens=cached_tokens)
    answer.records[0]["message"]["id"] = reply_id
    return recorded(answer, answer.request | {"system": system})


@pytest.mark.parametrize(("reply_id", "cached"), [(f"chatcmpl-{LLAMA_ID}", 80), ("msg_1", 300)])
def test_a_billing_line_that_the_server_ignores_hides_no_miss(reply_id, cached):
    with_billing_line("a1b2c", "clean", 0, reply_id)
    assert with_billing_line("d3e4f", "clean", 899, reply_id).cache_miss is None
    miss = with_billing_line("05a6b", "dirty", cached, reply_id).cache_miss
    assert "dirty" in miss and "cch" not in miss


def test_a_billing_line_that_the_server_minds_is_the_miss():
    with_billing_line("a1b2c", "clean", 0)
    assert "cch=d3e4f" in with_billing_line("d3e4f", "clean", 25).cache_miss


def responses(items, prompt_tokens, cached_tokens, reply_id="resp_1", **fields):
    answer = apis.responses(stream=False, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
    answer.records[0]["id"] = reply_id
    return recorded(answer, answer.request | {"input": [*apis.QUESTION, *items], **fields})


NEXT_TURN = [turn("assistant", apis.TEXT), turn("user", "Now open the first one, and tell me all that it does.")]


@pytest.mark.parametrize("reasoning", [{"summary": [{"text": "Weigh it. " * 200}]}, {"encrypted_content": "AAAA"}])
def test_a_prompt_may_shrink_by_its_old_reasoning(reasoning):
    item = {"type": "reasoning", **reasoning}
    responses([item], 900, 0)
    summary = responses([item, *NEXT_TURN], 340, 20)
    assert (summary.conversation, summary.findings, summary.notices) == (1, [], [])


def test_without_reasoning_a_prompt_that_shrinks_was_cut():
    responses([], 900, 0)
    assert faults(responses(NEXT_TURN, 340, 20)) == [("truncated_prompt", None)]


@pytest.mark.parametrize(
    ("reply_id", "first_count", "counts"),
    [("resp_240127", 0, False), ("resp_1", 7, True), (f"resp_{LLAMA_ID}", 0, True)],
)
def test_no_cached_tokens_in_a_response_is_a_miss_only_if_the_server_counts_them(reply_id, first_count, counts):
    responses([], 300, first_count, reply_id)
    summary = responses(NEXT_TURN, 340, 0, reply_id)
    assert (summary.usage["cached_tokens"], bool(summary.cache_miss)) == (0 if counts else None, counts)


def test_newer_ollamas_count_what_they_have_cached():
    assert recorded(apis.ollama_chat(cached_tokens=16)).usage["cached_tokens"] == 16


@pytest.mark.parametrize(
    ("reply_id", "fields", "expected"),
    [("resp_1", {"max_output_tokens": 9}, []), (f"resp_{LLAMA_ID}", {}, []), ("resp_1", {}, [("empty_reply", None)])],
)
def test_a_response_that_was_cut_and_is_called_completed_is_not_empty(reply_id, fields, expected):
    answer = apis.responses(stream=False)
    answer.records[0] |= {
        "id": reply_id,
        "output": [{"type": "reasoning", "content": [{"text": "They ask about the"}]}],
    }
    summary = recorded(answer, answer.request | fields)
    assert faults(summary) == expected and bool(summary.notices) != bool(expected)


def test_a_call_that_the_limit_cut_before_its_arguments_is_not_bad():
    answer = apis.messages("", [("read", {})], stream=False)
    assert faults(recorded(answer)) == [("bad_tool_call", None)]
    answer.records[0]["stop_reason"] = "max_tokens"
    assert faults(recorded(answer)) == []


def from_ollama(prompt_tokens, url="http://127.0.0.1:1"):
    """A request that is mostly tools, as opencode's are."""
    answer = apis.chat(prompt_tokens=prompt_tokens)
    for record in answer.records:
        record["system_fingerprint"] = "fp_ollama"
    functions = [{"name": f"tool_{number}", "description": RULES, "parameters": apis.PARAMETERS} for number in range(7)]
    tools = [{"type": "function", "function": function} for function in functions]
    return recorded(answer, answer.request | {"tools": tools}, url)


@pytest.mark.parametrize(("context", "read", "is_cut"), [(600, 600, True), (4096, 512, False), (600, 590, False)])
def test_a_prompt_that_fills_ollamas_context_was_cut(monkeypatch, context, read, is_cut):
    monkeypatch.setenv("TOKENGLASS_API_KEY", "sk-0123456789abcdef")
    with serve(lambda *_: {"models": [{"name": "m:latest", "context_length": context}]}) as server:
        summary = from_ollama(read, server.url)
    assert (summary.context, faults(summary)) == (context, [("truncated_prompt", None)] if is_cut else [])
    ((path, _, headers),) = server.requests
    assert (path, headers["Authorization"]) == ("/api/ps", None)


@pytest.mark.parametrize(("read", "is_cut"), [(512, True), (513, False), (1024, False)])
def test_a_cut_shows_also_where_ollama_does_not_tell_its_context(read, is_cut):
    assert bool(from_ollama(read).findings) == is_cut


def test_a_server_that_is_not_known_is_asked_nothing():
    with serve(lambda *_: {}) as server:
        assert recorded(apis.chat(), url=server.url).context is None
    assert server.requests == []


def test_the_shared_exchanges(shared_data):
    outcomes = []
    for case in map(json.loads, (shared_data / "exchanges.jsonl").read_text().splitlines()):
        for exchange in case["exchanges"]:
            reply = apis.Reply(exchange["path"], exchange["request"], [exchange["response"].encode()], "whole")
            summary = recorded(reply)
            assert not (case["healthy"] and summary.notices), case["about"]
        outcomes.append([finding["kind"] for finding in summary.findings])
    violation = ["protocol_violation"]
    assert outcomes == [violation, ["ignored_setting"], violation, violation, ["bad_vector"], ["empty_reply"], [], []]
