"""The properties that scripts/fuzz.py tests, on its seeds and on inputs that once broke them."""

import json

import pytest

from support import apis, cli, fuzzing
from support.tapping import faults, recorded
from tokenglass.configs import InputError


def nested(depth):
    return b"[" * depth + b"]" * depth


@pytest.mark.parametrize("make", [apis.chat, apis.responses, apis.messages, apis.ollama_chat])
def test_an_exchange_that_is_cut_anywhere_is_read(make):
    data = fuzzing.exchange_bytes(make("Yes.", apis.CALLS[:1]))
    for end in range(0, len(data), 97):
        fuzzing.read_exchange(data[:end])


@pytest.mark.parametrize("number", range(len(fuzzing.CALL_FORMATS)))
def test_a_call_that_is_cut_anywhere_is_parsed(number):
    _, call = fuzzing.CALL_FORMATS[number]
    for end in range(len(call) + 1):
        fuzzing.parse_calls(bytes([number]) + call[:end].encode())


def test_a_deeply_nested_request_is_refused_by_name(tmp_path):
    request = apis.chat().request | {"stream": json.loads(nested(400))}
    with pytest.raises(InputError, match="nests more than 150 levels"):
        recorded(apis.chat(), request)
    file = tmp_path / "request.json"
    file.write_text(json.dumps(request))
    result = cli("scan", "-", "--request", file, stdin="Hi")
    assert (result.returncode, "nests more than" in result.stderr) == (2, True)


def test_a_deeply_nested_field_of_a_response_is_named():
    reply = apis.messages()
    reply.records[-1] = b'event: message_stop\ndata: {"type": %s}\n\n' % nested(400)
    summary = recorded(reply)
    assert faults(summary)[0] == ("protocol_violation", "type") and "deeply nested" in summary.findings[0]["message"]
