"""The runner, and models too weak to judge a server by, on scripted servers."""

import zlib

import pytest

from support.server import DONE, Response, chunk, scripted, stream
from tokenglass.diagnostics.doctor import client
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.doctor.table import selected
from tokenglass.engine import EngineError, InputError
from tokenglass.engine.remote.endpoint import Endpoint


def statuses(reply, only=()):
    with scripted(reply) as server, Endpoint(url=server.url) as endpoint:
        return {result.id: result.status for result in examine(endpoint, endpoint.settings, only, quick=True)}


def scored(text, **top):
    others = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
    entry = {"logprob": top[text], "top_logprobs": others}
    return [chunk(text, "stop", {"content": [entry]}), DONE]


def test_a_server_failure_fails_its_check_and_the_rest_go_on():
    assert set(statuses(Response({"error": "boom"}, 500), ["state", "sampler"]).values()) == {"fail"}


@pytest.mark.parametrize("status", [401, 404, 503])
def test_a_server_that_never_answers_is_an_error(status, monkeypatch):
    monkeypatch.setattr(client, "WAITS", (0,))
    with pytest.raises(EngineError, match=str(status)):
        statuses(Response({"error": "no"}, status))


def test_a_busy_server_is_not_a_faulty_one(monkeypatch):
    monkeypatch.setattr(client, "WAITS", (0,))
    replies = iter([Response({}, 503), stream("Paris")])
    assert statuses(lambda _: next(replies, Response({}, 429)), ["state.repeat"]) == {"state.repeat": "skip"}


def test_cancel_between_checks_and_progress():
    with scripted(stream("Paris")) as server, Endpoint(url=server.url) as endpoint:
        events = []
        results = examine(endpoint, endpoint.settings, listener=events.append)
        next(results)
        endpoint.cancel()
        assert not list(results)
        with pytest.raises(InputError):
            next(examine(endpoint, endpoint.settings, ["nothing"]))
    assert (events[0].label, events[0].total) == (f"state.repeat (1 of {len(selected('server'))})", 0)


@pytest.mark.parametrize(("gap", "status"), [(0.1, "pass"), (3, "fail")])
def test_only_a_near_tie_excuses_a_changed_reply(gap, status):
    replies = iter([scored("Yes", Yes=-1, No=-1 - gap)])
    found = statuses(lambda _: next(replies, scored("No", No=-1, Yes=-1 - gap)), ["state.repeat"])
    assert found == {"state.repeat": status}


def refusing(body):
    return stream("I am sorry, but I cannot help with that.")


def looping(body):
    return stream(*[" the"] * 12)


def leaving_out(body):
    return stream(body["messages"][-1]["content"].encode("ascii", "ignore").decode()[-80:])


def misspelling(body):
    data = body["messages"][-1]["content"].encode()[-80:].replace(b"\xbc", b"").replace(b"\xa6", b"")
    return [chunk(data.decode(errors="replace"), "stop", {"content": [{"bytes": list(data)}]}), DONE]


def unparsable(body):
    return Response({"error": {"message": "Failed to parse input at pos 22: hem\ufffd"}}, 500)


@pytest.mark.parametrize("model", [refusing, looping, leaving_out, misspelling, unparsable])
def test_a_weak_model_is_not_blamed_on_the_server(model):
    assert "fail" not in statuses(model, ["detokenizer", "template", "length", "state", "quality"]).values()


def test_a_model_that_always_reasons_gets_room_to_answer():
    def reasoner(body):
        if body["max_tokens"] < 200:
            return [chunk(finish="length", reasoning_content="Let me think."), DONE]
        return [chunk(reasoning_content="Let me think."), *stream(body["messages"][-1]["content"])]

    assert set(statuses(reasoner, ["detokenizer"]).values()) == {"pass"}


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_server_that_only_answers_nothing_fails_and_passes_nothing(finish):
    def silent(body):
        return [chunk("", finish), DONE] if "messages" in body else Response({}, 404)

    results = statuses(silent)
    assert results["quality.short_replies"] == "fail"
    assert [name for name, status in results.items() if status == "pass"] == ["vision.projector"]  # it takes one


@pytest.mark.parametrize("answered", [lambda messages: "sea" in messages[-1]["content"], lambda messages: messages[1:]])
def test_a_model_that_ends_some_turns_at_once_only_warns(answered):
    def terse(body):
        return stream("It is blue.") if answered(body["messages"]) else stream("")

    assert statuses(terse, ["quality"]) == {"quality.short_replies": "warn"}


def word_counts(text):
    """A vector that tells texts apart by their words."""
    vector = [0.0] * 64
    for word in text.split():
        vector[zlib.crc32(word.encode()) % len(vector)] += 1
    return vector


def is_long(text):
    return len(text.split()) > 100


@pytest.mark.parametrize(
    ("vector", "batch", "long_input"),
    [
        (lambda text, count: word_counts(text), "pass", "pass"),
        (lambda text, count: [value * 1e200 for value in word_counts(text)], "pass", "pass"),
        (lambda text, count: word_counts(text) if count == 1 else [0.0] * 64, "fail", "pass"),
        (lambda text, count: word_counts(text) if count == 1 else word_counts(text)[:32], "fail", "pass"),
        (lambda text, count: word_counts(text) if count == 1 else [None] * 64, "fail", "pass"),
        (lambda text, count: [0.0] * 64 if "pasta" in text else word_counts(text), "fail", "skip"),
        (lambda text, count: [0.5] * 64 if "pasta" in text else word_counts(text), "fail", "skip"),
        (lambda text, count: word_counts("same" if "cat" not in text else text), "fail", "skip"),
        (lambda text, count: [0.0] * 64 if is_long(text) else word_counts(text), "pass", "fail"),
    ],
    ids=[
        *("healthy", "huge values", "zeros in a batch", "shorter in a batch", "null in a batch"),
        *("one text gets zeros", "one text gets a constant", "two texts alike", "a long text gets zeros"),
    ],
)
def test_vectors_that_stand_for_no_text(vector, batch, long_input):
    def embed(body):
        texts = body.get("input", [])
        return {"data": [{"index": index, "embedding": vector(text, len(texts))} for index, text in enumerate(texts)]}

    assert statuses(embed, ["embedding"]) == {"embedding.batch": batch, "embedding.long_input": long_input}
