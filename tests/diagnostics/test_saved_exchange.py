"""`scan` on a saved response in each API, whole and streamed."""

import base64
import json
import struct

import pytest

from support import cli
from support.server import DONE, chunk, event, stream
from tokenglass.diagnostics.saved_exchange import read_request, read_response, scan_response
from tokenglass.engine.remote.apis import APIS

HEALTHY = "The latest news is good."
LEAK = "TheĠlatestĠnewsĊĊInĠtheĠworld"
CITY = {"type": "object", "required": ["city"]}


def lines(*records):
    return [json.dumps(record).encode() + b"\n" for record in records]


def saved(response):
    """The text of a file that holds a whole response, or the writes of a stream."""
    return json.dumps(response, indent=2) if isinstance(response, dict) else b"".join(response).decode()


def responses_api(*output):
    return {"object": "response", "status": "completed", "output": list(output)}


def messages_api(*content, stop_reason="end_turn"):
    return {"type": "message", "role": "assistant", "content": list(content), "stop_reason": stop_reason}


def replies(text):
    """The same reply in each form, with reasoning before it where the API has a field for that."""
    start = text[:7]
    end = text[7:]
    whole_response = responses_api(
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "content": [{"type": "output_text", "text": text}]},
    )
    return {
        "chat": {"choices": [{"message": {"content": text, "reasoning_content": "Hm."}, "finish_reason": "stop"}]},
        "chat, streamed": [b": hello\n\n", event({"choices": []}), chunk(reasoning="Hm."), *stream(start, end)],
        "completions": {"choices": [{"text": text, "finish_reason": "stop"}]},
        "completions, streamed": [
            event({"choices": [{"text": start}]}),
            event({"choices": [{"text": end, "finish_reason": "stop"}]}),
            DONE,
        ],
        "responses": whole_response,
        "responses, streamed": [
            b"event: response.created\n" + event({"type": "response.created", "response": {"output": []}}),
            event({"type": "response.reasoning_text.delta", "delta": "Hm."}),
            *(event({"type": "response.output_text.delta", "delta": piece}) for piece in (start, end)),
            event({"type": "response.completed", "response": whole_response}),
        ],
        "messages": messages_api({"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}),
        "messages, streamed": [
            b"event: message_start\n" + event({"type": "message_start", "message": messages_api(stop_reason=None)}),
            event({"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}}),
            event({"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm."}}),
            event({"type": "content_block_start", "index": 1, "content_block": {"type": "text"}}),
            *(event({"type": "content_block_delta", "index": 1, "delta": {"text": piece}}) for piece in (start, end)),
            event({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}),
        ],
        "ollama chat": {"message": {"role": "assistant", "content": text, "thinking": "Hm."}, "done": True},
        "ollama chat, streamed": lines(
            {"message": {"content": "", "thinking": "Hm."}, "done": False},
            {"message": {"content": start}, "done": False},
            {"message": {"content": end}, "done": True},
        ),
        "ollama generate": {"response": text, "thinking": "Hm.", "done": True},
        "ollama generate, streamed": lines({"response": start, "done": False}, {"response": end, "done": True}),
        "llama-server": {"content": text, "stop_type": "eos"},
        "llama-server, streamed": [event({"content": start}), event({"content": end, "stop_type": "eos"})],
    }


def kinds(response, request=None):
    return [finding.kind for finding in scan_response(read_response(saved(response)), request)]


@pytest.mark.parametrize("form", replies(""))
def test_the_reply_in_each_form_is_scanned(form):
    assert kinds(replies(HEALTHY)[form]) == []
    response = read_response(saved(replies(LEAK)[form]))
    (finding,) = scan_response(response, None)
    assert (response.content, response.error, finding.kind) == (LEAK, None, "marker_leak")
    assert finding.end <= len(LEAK)


def test_those_forms_cover_every_api_of_text_both_ways():
    formats = [read_response(saved(response)).format for response in replies(HEALTHY).values()]
    expected = {(api, streamed) for api in APIS if not api.embeds for streamed in (False, True)}
    assert {(form.api, form.streamed) for form in formats} == expected


@pytest.mark.parametrize(
    ("vector", "expected"),
    [
        ([0.6, 0.8], []),
        ([0.6, None], ["non_finite"]),
        (base64.b64encode(struct.pack("<2f", 0.6, float("nan"))).decode(), ["non_finite"]),
        ("not a vector", ["protocol_violation"]),
    ],
)
def test_embeddings(vector, expected):
    assert kinds({"object": "list", "data": [{"index": 0, "embedding": vector}]}) == expected


@pytest.mark.parametrize(("arguments", "expected"), [({"city": "Oslo"}, []), ({"town": "Oslo"}, ["bad_tool_call"])])
def test_a_call_is_held_to_a_request_in_the_same_api(tmp_path, arguments, expected):
    function = {"type": "function", "name": "weather", "parameters": CITY}
    exchanges = [
        (
            {"input": "Weather?", "tools": [function]},
            responses_api({"type": "function_call", "name": "weather", "arguments": json.dumps(arguments)}),
        ),
        (
            {"input": "Weather?", "tools": [{"type": "namespace", "name": "outdoors", "tools": [function]}]},
            responses_api({"type": "function_call", "name": "weather", "arguments": json.dumps(arguments)}),
        ),
        (
            {"messages": [], "tools": [{"name": "weather", "input_schema": CITY}]},
            messages_api({"type": "tool_use", "name": "weather", "input": arguments}, stop_reason="tool_use"),
        ),
    ]
    file = tmp_path / "request.json"
    for body, response in exchanges:
        file.write_text(json.dumps(body))
        assert kinds(response, read_request(file, read_response(saved(response)))) == expected


@pytest.mark.parametrize(
    "text",
    [
        'A stream looks like this:\n\ndata: {"choices": [{"delta": {"content": "a"}}]}\n\n',
        "data: the plural of datum",
        '{"role": "user", "content": "Hi"}\n{"role": "assistant", "content": "Hello"}\n',
        '{"prompt": "Hi", "response": "Hello"}\n{"prompt": "Bye", "response": "Bye"}\n',
        '{"error": {"message": "no such model"}}',
        '{"city": "Oslo"}',
        '{"city": ',
        "[1, 2]",
        "",
    ],
)
def test_other_text_is_no_response(text):
    assert read_response(text) is None


def test_the_command_scans_a_stream_that_was_cut_and_says_so(tmp_path):
    request = tmp_path / "request.json"
    request.write_text(json.dumps({"input": "Where?", "text": {"format": {"type": "json_schema", "schema": CITY}}}))

    def scan(writes):
        return cli("scan", "-", "--request", request, "--json", stdin=saved(writes))

    writes = replies('{"town": "Oslo"}')["responses, streamed"]
    assert [finding["kind"] for finding in scan(writes).json["findings"]] == ["schema_violation"]
    cut = scan(writes[:-2])
    assert cut.json == {"findings": [], "reply": '{"town"'} and "was cut before the reply ended" in cut.stderr


def test_a_loop_that_the_server_ended_is_found_and_noted():
    writes = lines(*({"response": text, "done": False} for text in ["The", " answer", *"!" * 31]))
    assert kinds(writes) == ["repetition"]
    assert "Ollama ended the reply itself" in cli("scan", "-", stdin=saved(writes)).stderr


def test_a_fault_in_the_reasoning_is_found_and_has_no_span_in_the_content():
    response = {"message": {"content": HEALTHY, "thinking": LEAK}, "done": True}
    (finding,) = scan_response(read_response(saved(response)), None)
    assert (finding.kind, finding.start, finding.end) == ("marker_leak", 0, 0)
    assert finding.message.startswith("In the reasoning: ")


@pytest.mark.parametrize("prefix", ["", "data: "])
def test_a_lone_chunk_is_no_whole_reply(prefix):
    text = prefix + json.dumps({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    result = cli("scan", "-", "--json", stdin=text)
    assert result.json["findings"] == []
    assert "one chunk of a stream" in result.stderr
    assert kinds([chunk(finish="stop"), DONE]) == ["empty_reply"]


@pytest.mark.parametrize(
    ("response", "error"),
    [
        ({"response": LEAK, "error": "none"}, None),
        ({"choices": [{"index": 1, "message": {"content": LEAK}}]}, None),
        ({"choices": [{"message": {"content": LEAK}}], "error": "boom"}, "the server reported an error: boom"),
    ],
)
def test_a_reply_that_a_client_would_pass_over_is_scanned(response, error):
    assert kinds(response) == ["marker_leak"]
    assert read_response(saved(response)).error == error


@pytest.mark.parametrize("prefix", ["", "data: "])
def test_an_error_without_a_reply_is_noted(prefix):
    assert "reported an error: boom" in cli("scan", "-", stdin=prefix + '{"error": {"message": "boom"}}').stderr


def test_an_ollama_stream_that_was_cut_is_not_blamed_on_ollama():
    writes = lines({"response": "The", "done": False}, {"response": " sea", "done": False})
    assert read_response(saved(writes)).error == "the file ends before the reply did"


def test_other_json_with_an_embedding_is_no_response():
    assert read_response(json.dumps({"data": [{"embedding": [0.6], "text": LEAK}]})) is None
