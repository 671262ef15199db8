"""What is sent to a scripted server, and what is made of its replies."""

import pytest

from support.server import DONE, Response, chunk, event, scripted, serve, stream
from tokenglass.engine import EngineError, InputError, Message, Request, Settings
from tokenglass.engine.events import Exchange, Loaded
from tokenglass.engine.remote.addresses import base_url
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import TooLong
from tokenglass.engine.remote.models import ServedModel
from tokenglass.engine.text.parser import Reasoning, Text


def chat(reply, owner="someone", **values):
    with scripted(reply, owner) as server, Endpoint(url=server.url) as endpoint:
        return endpoint.chat("Hi", **values), server.requests[-1][1]


@pytest.mark.parametrize("given", ["host:8", "http://host:8/", "http://host:8/v1/", "host:8/v1/chat/completions"])
def test_base_with_or_without_v1(given):
    assert base_url(given) == "http://host:8/v1"


@pytest.mark.parametrize("given", ["ftp://host", "http://", "http://host:port", "http://host:99999", "http://a..b"])
def test_bad_urls(given):
    with pytest.raises(InputError):
        base_url(given)


def test_chunks_are_not_counted_as_tokens():
    reply, _ = chat([b": ping\n\n", chunk(role="assistant"), chunk(""), *stream("Hello there", " you")])
    assert (reply.text, reply.finish_reason, len(reply.tokens)) == ("Hello there you", "stop", 2)
    assert reply.ids is reply.completion_tokens is reply.prompt_tokens is reply.tokens_per_second is None
    assert reply.tokens[0].raw == b"Hello there".hex() and reply.tokens[0].logprob is None


def test_figures_come_from_a_last_chunk_without_choices():
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    timings = {"predicted_n": 5, "predicted_ms": 200, "predicted_per_second": 25, "prompt_ms": 50}
    reply, _ = chat([chunk("a", "length"), event({"choices": [], "usage": usage, "timings": timings}), DONE])
    assert (reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens) == (9, 4, 5)
    assert (reply.tokens_per_second, reply.prefill_per_second, reply.finish_reason) == (20, 100, "length")


@pytest.mark.parametrize(
    "logprobs",
    [
        {"content": [{"token": "a", "logprob": -1, "top_logprobs": [{"token": "b", "logprob": -0.5}]}]},
        {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"b": -0.5}]},
    ],
)
def test_logprobs(logprobs):
    token = chat([chunk("a", "stop", logprobs), DONE])[0].tokens[0]
    assert (token.logprob, token.top[0].text, token.top[0].logprob) == (-1, "b", -0.5)


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_reasoning_is_wrapped(name):
    reply, _ = chat([chunk(**{name: "Hm"}), chunk(**{name: "m."}), *stream("Yes")])
    assert reply.text == "<think>Hmm.</think>Yes"


@pytest.mark.parametrize(
    ("owner", "sent"),
    [
        ("llamacpp", {"content": "<think> is one", "reasoning_content": "Is </think> a tag?"}),
        ("someone", {"content": "<think> is one", "reasoning_content": "Is </think> a tag?"}),
    ],
)
def test_reasoning_that_a_server_set_apart_stays_apart_whatever_it_quotes(owner, sent):
    answer = [chunk(reasoning_content="Is </think>"), chunk(reasoning_content=" a tag?"), *stream("<think>", " is one")]
    with scripted(answer, owner) as server, Endpoint(url=server.url) as endpoint:
        parts = endpoint.chat("Hi").parts
        assert parts == (Reasoning("Is </think> a tag?"), Text("<think> is one"))
        endpoint.chat([Message("user", "Hi"), Message("assistant", parts), Message("user", "More")])
    assert server.requests[-1][1]["messages"][1] == {"role": "assistant", **sent}


def test_a_figure_of_the_wrong_shape_costs_only_itself():
    usage = {"prompt_tokens": "nine", "completion_tokens": 2}
    entry = {"logprob": -1, "bytes": None, "top_logprobs": [{"token": "b", "logprob": None}, {"logprob": -2}]}
    reply, _ = chat([chunk("a", "stop", {"content": [entry]}), event({"usage": usage, "timings": 3}), DONE])
    assert (reply.text, reply.prompt_tokens, reply.completion_tokens) == ("a", None, 2)
    assert (reply.tokens[0].logprob, [each.logprob for each in reply.tokens[0].top]) == (-1, [-2])


def test_a_bad_item_in_a_list_costs_only_itself():
    def respond(path, body):
        return {"choices": [{"text": "a"}, None]} if body else {"data": [{"id": 7}, None]}

    with serve(respond) as server, Endpoint(url=server.url) as endpoint:
        reply = endpoint.chat("Hi")
    assert (reply.text, reply.loaded.name) == ("a", "7")


def test_a_server_that_does_not_stream():
    reply, _ = chat({"choices": [{"message": {"content": "All"}, "finish_reason": "stop"}]})
    assert (reply.text, reply.tokens_per_second) == ("All", None)


def test_settings_that_cannot_be_sent_are_named():
    reply, body = chat(stream("a"), "library", context=512, repeat_penalty=1.2, stop="x", seed=3)
    assert (body["model"], body["stop"], body["seed"], "top_k" in body) == ("tiny", ["x"], 3, False)
    assert "local model: context." in reply.notices[0]
    assert "Ollama ignores them: repeat_penalty, top_k, min_p." in reply.notices[1]
    reply, body = chat(stream("a"), "vllm", repeat_penalty=1.2)
    assert (body["repetition_penalty"], reply.notices, reply.prompt.seed) == (1.2, [], body["seed"])


@pytest.mark.parametrize("message", ["Unrecognized request argument: top_k", "unknown field"])
def test_rejected_fields_are_dropped_named_and_remembered(message):
    def strict(body):
        return Response({"error": {"message": message}}, 400) if "top_k" in body else stream("a")

    with scripted(strict) as server, Endpoint(url=server.url, seed=1) as endpoint:
        replies = [endpoint.chat("Hi"), endpoint.chat("Hi")]
    assert all(reply.text == "a" and "top_k" in reply.notices[0] for reply in replies)
    assert len(server.requests) == 4
    assert replies[0].prompt.seed == server.requests[-1][1].get("seed")


def test_raw_prefix_and_reset():
    with scripted(stream("lo"), "llamacpp") as server, Endpoint(url=server.url) as endpoint:
        endpoint.reset()
        for raw in (False, True):
            list(endpoint.generate(Request([Message("user", "Hi ")], endpoint.settings.changed(raw=raw), "Hel")))
    (_, first, _), (path, second, _) = server.requests[-2:]
    assert (first["messages"][-1], first["cache_prompt"]) == ({"role": "assistant", "content": "Hel"}, False)
    assert (path, second["prompt"], "cache_prompt" in second) == ("/v1/completions", "Hi Hel", False)


def test_a_server_that_cannot_continue_says_so():
    with scripted(stream("a")) as server, Endpoint(url=server.url) as endpoint, pytest.raises(InputError):
        list(endpoint.generate(Request([Message("user", "Hi")], endpoint.settings, "Hel")))


def test_several_models_need_a_name():
    with scripted(stream("a"), models=("one", "two")) as server:
        with Endpoint(url=server.url) as endpoint, pytest.raises(InputError, match="one, two"):
            endpoint.load()
        with Endpoint(url=server.url, model="two") as endpoint:
            assert endpoint.chat("Hi").loaded.name == "two"


def test_embeddings_come_in_order_or_not_at_all():
    answer = {"data": [{"index": 1, "embedding": [2.0]}, {"index": 0, "embedding": [1.0]}]}
    with scripted(lambda body: answer) as server, Endpoint(url=server.url) as endpoint:
        assert endpoint.embed(["a", "b"]) == ([[1.0], [2.0]], None)
        assert endpoint.count("a") is None
        with pytest.raises(EngineError, match="2 embeddings for 1"):
            endpoint.embed(["a"])
        answer = {"data": [{"embedding": [None]}]}
        with pytest.raises(EngineError, match="finite"):
            endpoint.embed(["a"])
        answer = Response({"error": "More tokens than batch size"}, 500)
        with pytest.raises(TooLong):
            endpoint.embed(["a"])


def test_the_further_sampling_and_reasoning_settings_are_sent_or_named():
    values = {"typical": 0.9, "xtc_probability": 0.5, "logit_bias": "7-inf,8+2", "reasoning_budget": 9}
    values |= {"reasoning_effort": "low", "thinking": "on", "chat_template_kwargs": '{"a": 1}'}
    _, body = chat(stream("a"), "llamacpp", **values)
    wanted = {"typical_p": 0.9, "xtc_probability": 0.5, "logit_bias": {"7": -100, "8": 2}, "thinking_budget_tokens": 9}
    wanted |= {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": True, "a": 1}}
    assert wanted.items() <= body.items()
    reply, body = chat(stream("a"), "library", **values)
    assert "typical_p" not in body and all(name in reply.notices[0] for name in ("typical", "reasoning_budget"))


def test_thinking_sets_the_variable_of_the_template_that_the_server_shows():
    served = ServedModel(Loaded("m", ""), template="{{ messages[0].content }}{% if thinking %}<think>{% endif %}")
    assert served.variables(Settings(thinking="on")) == ({"enable_thinking": True, "thinking": True}, [])


def test_a_call_in_openais_older_form_is_read():
    pieces = [{"name": "add", "arguments": '{"a"'}, {"arguments": ": 1}"}]
    reply, _ = chat([*(chunk(function_call=piece) for piece in pieces), chunk(finish="function_call"), DONE])
    assert [(call.name, call.values) for call in reply.calls] == [("add", {"a": 1})]


def test_the_calls_of_a_whole_message_stay_apart_even_with_one_id():
    calls = [{"id": "call", "function": {"name": "add", "arguments": f'{{"a": {n}}}'}} for n in (1, 2)]
    reply, _ = chat({"choices": [{"message": {"tool_calls": calls}, "finish_reason": "tool_calls"}]})
    assert [call.values for call in reply.calls] == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(("vector", "non_finite"), [([0.6, 0.8], False), ([0.6, None], True)])
def test_the_vectors_of_a_request_that_is_sent_again_are_checked(vector, non_finite):
    recorded = Exchange("/v1/embeddings", {"model": "tiny", "input": "a"}, streamed=False)
    with scripted({"data": [{"embedding": vector}]}) as server, Endpoint(url=server.url) as endpoint:
        *_, done = endpoint.generate(Request([], endpoint.settings, verbatim=recorded))
    assert done.non_finite is non_finite
