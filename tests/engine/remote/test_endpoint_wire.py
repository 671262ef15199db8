"""The stream parser, without a network."""

import json
import random
from contextlib import suppress
from itertools import pairwise

import pytest

from support.server import DONE, chunk, event
from tokenglass.configs.errors import EngineError
from tokenglass.engine.remote import wire
from tokenglass.engine.remote.assembler import Assembler
from tokenglass.engine.remote.secret import Secret

TEXT = 'The 埼玉県 "news"\n💀 é\u2028\\ 🦙'


def assemble(*reads):
    assembler = Assembler()
    records = wire.records([(data, 1.0) for data in reads], Secret("UNSET_KEY"))
    tokens = [token for record, time in records for token in assembler.take(record or {}, time)]
    return "".join(token.text for token in tokens) + assembler.end().text, tokens


def pieces(data, rng, count):
    cuts = sorted(rng.choices(range(len(data) + 1), k=count))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def raw_chunk(data):
    content = json.dumps(data.decode(errors="surrogateescape"), ensure_ascii=False).encode(errors="surrogateescape")
    return b'data: {"choices":[{"delta":{"content":' + content + b"}}]}\n\n"


def test_any_cutting_of_chunks_and_reads_gives_the_text():
    rng = random.Random(0)
    units = [chr(int.from_bytes(TEXT.encode("utf-16-be")[at : at + 2])) for at in range(0, 2 * len(TEXT) + 4, 2)]
    for _ in range(500):
        as_bytes = [raw_chunk(part) for part in pieces(TEXT.encode(), rng, 12)]
        as_halves = [chunk("".join(part)) for part in pieces(units, rng, 12)]
        body = rng.choice([b"", b": keep-alive\n\n", b"event: message\nid: 4\n"]).join(
            rng.choice([as_bytes, as_halves])
        )
        body = (body + DONE).replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        assert assemble(*pieces(body, rng, rng.randrange(40)))[0] == TEXT


def test_damaged_streams_give_text_or_one_clear_error():
    rng = random.Random(1)
    entry = {"id": 1, "token": "a", "bytes": [97], "logprob": -1, "top_logprobs": [{"token": "b", "logprob": -2}]}
    choice = {"delta": {"content": "a", "reasoning": "b"}, "logprobs": {"content": [entry]}, "finish_reason": "stop"}
    record = {"choices": [choice], "usage": {"prompt_tokens": 3}, "timings": {"predicted_n": 2, "predicted_ms": 5}}
    junk = [None, True, -1, 10**400, float("nan"), "", "x", "\ud83d", "\udc00", [], [[]], {}, {"0": 1}, [None]]

    def damaged(value):
        if rng.random() < 0.1:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: damaged(inner) for key, inner in value.items()}
        return [damaged(inner) for inner in value] if isinstance(value, list) else value

    parsed = 0
    for _ in range(3000):
        body = bytearray(event(damaged(record)) + event(damaged(record)))
        for _ in range(rng.choice([0, 0, 1, 3])):
            body[rng.randrange(len(body))] = rng.randrange(256)
        with suppress(EngineError):
            text, tokens = assemble(*pieces(bytes(body), rng, 3))
            text.encode()
            json.dumps(tokens, default=vars, allow_nan=False, ensure_ascii=False).encode()
            parsed += bool(tokens)
    assert parsed > 1000


def test_raw_and_pending_show_a_split_character():
    _, tokens = assemble(raw_chunk(b"\xe5\x9f"), raw_chunk(b"\xbc!"))
    assert [(t.raw, t.text, t.pending) for t in tokens] == [("e59f", "", "e59f"), ("bc21", "埼!", "")]


@pytest.mark.parametrize("data", [raw_chunk(b"\xff"), chunk("\ud83d"), chunk("\ude00")])
def test_what_cannot_be_completed_is_marked_not_dropped(data):
    text, tokens = assemble(data, chunk("a"))
    assert text == "\ufffda" and any(token.invalid for token in tokens)


def test_data_over_several_lines_and_without_blank_lines():
    several = b'data: {"choices":\ndata: [{"text": "a"}]}\n\n'
    assert assemble(several, chunk("b")[:-1], chunk("c")[:-2])[0] == "abc"


@pytest.mark.parametrize("data", [b"x" * 1000, b"data: [\n" * 200])
def test_a_chunk_is_bounded(data, monkeypatch):
    monkeypatch.setattr(wire, "EVENT_LIMIT", 100)
    with pytest.raises(EngineError, match="over the limit"):
        assemble(data)
