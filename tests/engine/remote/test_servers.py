"""Where servers differ from OpenAI's API, by their own source."""

import time

import pytest

from support.server import DONE, Response, chunk, event, llama_server, scripted, stream
from tokenglass.engine import EngineError, InputError, Message, Reply, Request
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.text.parser import split

PAST = [Message("user", "A"), Message("assistant", "<think>hm</think>Yes"), Message("user", "B")]


def chat(answer, owner="someone", messages="Hi", **values):
    with scripted(answer, owner) as server, Endpoint(url=server.url) as endpoint:
        return endpoint.chat(messages, **values), server.requests[-1][1]


@pytest.mark.parametrize(
    ("owner", "field"), [("llamacpp", "reasoning_content"), ("vllm", "reasoning"), ("library", "reasoning")]
)
def test_past_reasoning_goes_in_the_servers_field(owner, field):
    assert chat(stream("a"), owner, PAST)[1]["messages"][1] == {"role": "assistant", "content": "Yes", field: "hm"}


def test_continued_reasoning_too_and_a_server_that_has_no_such_field():
    with (
        scripted([chunk(reasoning_content=" more"), *stream("Yes")], "llamacpp") as server,
        Endpoint(url=server.url) as endpoint,
    ):
        reply = Reply()
        for each in endpoint.generate(Request(PAST[:1], endpoint.settings, "<think>So far ")):
            reply.add(each)
    assert server.requests[-1][1]["messages"][-1] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "So far ",
    }
    assert split(reply.parts) == ("So far  more", "Yes", False)
    refusal = Response({"error": "property 'reasoning_content' is unsupported"}, 400)
    reply, body = chat(lambda body: refusal if "hm" in str(body) else stream("a"), messages=PAST)
    assert body["messages"][1]["content"] == "Yes" and "earlier reasoning" in reply.notices[0]


def test_ollama_behind_a_gateway_for_v1_alone():
    assert chat(stream("a"), "library", thinking="off")[1]["reasoning_effort"] == "none"
    with pytest.raises(InputError, match="applies the template"):
        chat(stream("a"), "library", raw=True)

    def ollama(*texts):
        return [event({"system_fingerprint": "fp_ollama", "choices": [{"delta": {"content": text}}]}) for text in texts]

    assert chat(ollama(*[" a"] * 31), "library")[0].finish_reason == "loop"
    with pytest.raises(EngineError, match="how it reports an error"):
        chat(ollama("a", ""), "library")


def test_a_real_llama_server_is_sent_windows_that_it_takes(tiny):
    with llama_server(tiny(), "-c", 512, threads=1) as url, Endpoint(url=url, max_tokens=1) as endpoint:
        reply = endpoint.chat("Hi", dry_multiplier=0.8, repeat_last_n=-1, logit_bias="65+100")
    body = reply.prompt.exchange.body
    assert (body["dry_penalty_last_n"], body["repeat_last_n"], reply.notices) == (512, 512, [])


def test_a_field_that_is_refused_inside_a_stream_is_left_out():
    refusal = [event({"error": {"message": "min_p is not supported with speculative decoding", "code": 400}}), DONE]
    reply, _ = chat(lambda body: refusal if "min_p" in body else stream("a"), "vllm")
    assert reply.text == "a" and reply.notices[0].endswith(": min_p.")


def test_openais_reasoning_models():
    def strict(body):
        if "max_tokens" in body:
            return Response({"error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}, 400)
        wrong = next((key for key in ("temperature", "top_p") if key in body), None)
        return (
            Response({"error": f"Unsupported value: '{wrong}' does not support that."}, 400) if wrong else stream("a")
        )

    reply, body = chat(strict, max_tokens=9)
    assert (reply.text, body["max_completion_tokens"]) == ("a", 9) and "temperature, top_p" in reply.notices[0]


def test_keep_alives_do_not_defeat_the_timeout():
    def idle(body):
        yield chunk("a")
        for _ in range(200):
            time.sleep(0.02)
            yield b": keep-alive\n\n"

    with pytest.raises(EngineError, match="nothing but keep-alives"):
        chat(idle, timeout=0.3)
