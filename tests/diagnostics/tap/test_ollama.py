"""A real Ollama: directly, and through the tap with the official clients."""

from pathlib import Path

import anthropic
import ollama as native
import openai
import pytest

from support import cli
from support.server import ollama
from support.tapping import tapped
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.why.subjects.greedy import greedy_body
from tokenglass.diagnostics.why.subjects.request_runner import RequestRunner
from tokenglass.diagnostics.why.symptom import Symptom
from tokenglass.engine import Message, Request
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.text.parser import Reasoning, Text

LONG = "The cat sat on a mat by the door. " * 260
THINKER = (
    'TEMPLATE """{{ if .IsThinkSet }}[think={{ .Think }}]{{ end }}{{ range .Messages }}{{ .Role }}:'
    '{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}({{ .Content }}){{ end }}"""'
)


@pytest.fixture(scope="module")
def url(starter, tiny, tmp_path_factory):
    models = {"smol": starter, "tiny": f"{tiny()}\n{THINKER}"}
    with ollama(tmp_path_factory.mktemp("ollama"), **models) as found:
        yield found


def test_it_is_recognised_and_given_raw_text_samplers_and_its_context(url):
    with Endpoint(url=url, model="me/smol", temperature=0, max_tokens=3) as endpoint:
        raw = endpoint.chat("The capital of France is", raw=True)
        assert (raw.text[:6], raw.prompt_tokens, raw.loaded.name) == (" Paris", 5, "me/smol:latest")
        assert raw.loaded.build.startswith("Ollama ") and not raw.notices and raw.tokens[0].top
        assert endpoint.chat("The capital of France is", raw=True, temperature=5, top_k=1).text == raw.text
        assert endpoint.chat("Hi", model="me/tiny", context=256).loaded.context == 256
        assert endpoint.file(endpoint.settings).read_bytes()[:4] == b"GGUF"


def test_typical_p_is_sent_only_when_it_is_set(url):
    with Endpoint(url=url, model="me/tiny", max_tokens=1) as endpoint:
        for values, expected in (({}, (None, None)), ({"typical": 0.9}, (0.9, 1.0))):
            sent = endpoint.prepare(Request([Message("user", "Hi")], endpoint.settings.changed(values)))
            runner = RequestRunner(endpoint, endpoint.settings, sent, Symptom(), launched=None)
            bodies = (sent.body, greedy_body(endpoint.server, runner))
            assert tuple(body["options"].get("typical_p") for body in bodies) == expected


def test_reasoning_goes_back_in_its_field_and_can_be_turned_off(url):
    with Endpoint(url=url, model="me/tiny", max_tokens=1) as endpoint:
        for past in (
            Message("assistant", "<think>hm</think>Yes"),
            Message("assistant", [Reasoning("hm"), Text("Yes")]),
        ):
            request = Request(
                [Message("user", "A"), past, Message("user", "B")], endpoint.settings.changed(thinking="off")
            )
            assert endpoint.rendered(request) == "[think=false]user:(A)assistant:<think>hm</think>(Yes)user:(B)"


@pytest.mark.slow
def test_a_loop_that_it_ends_is_no_cut_connection(url):
    arguments = "run", "--url", url, "-m", "me/smol", "--raw", "--temp", 0, "--no-stop-loops", "--json", "1" + "0" * 40
    result = cli(*arguments)
    assert (result.returncode, result.json["finish_reason"], result.json["findings"][0]["kind"]) == (
        0,
        "loop",
        "repetition",
    )


@pytest.mark.slow
def test_a_prompt_that_it_cuts_is_named_and_explained(url):
    found = cli("run", "--url", url, "-m", "me/tiny", "-n", 1, "--json", LONG).json["findings"]
    assert "read 512 tokens" in next(each for each in found if each["kind"] == "truncated_prompt")["message"]
    verdict = cli("why", "--json").json
    assert (verdict["verdict"], verdict["setting"]) == ("server", "context")
    assert 480 < len(verdict["evidence"]["smallest_request"]["messages"][0]["content"]) < 600  # a token is a byte
    chat = [Message(role, "x" * 150) for role in ("user", "assistant", "user", "assistant", "user")]
    with Endpoint(url=url, model="me/tiny", max_tokens=1) as endpoint:
        assert "oldest messages" in endpoint.chat(chat).done.unread and not endpoint.chat(chat[:1]).done.unread


MODEL = "me/smol"
MESSAGES = [{"role": "user", "content": "Name a colour."}]


def openai_client(base):
    return openai.OpenAI(base_url=f"{base}/v1", api_key="x")


def openai_chat(base, stream):
    answer = openai_client(base).chat.completions.create(model=MODEL, messages=MESSAGES, max_tokens=4, stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content for chunk in answer)
    return answer.choices[0].message.content


def openai_completions(base, stream):
    answer = openai_client(base).completions.create(model=MODEL, prompt="Hi", max_tokens=4, stream=stream)
    chunks = answer if stream else [answer]
    return "".join(chunk.choices[0].text for chunk in chunks)


def openai_responses(base, stream):
    answer = openai_client(base).responses.create(model=MODEL, input=MESSAGES, max_output_tokens=4, stream=stream)
    if stream:
        return "".join(event.delta for event in answer if event.type == "response.output_text.delta")
    return answer.output_text


def anthropic_messages(base, stream):
    client = anthropic.Anthropic(base_url=base, api_key="x")
    answer = client.messages.create(model=MODEL, messages=MESSAGES, max_tokens=4, stream=stream)
    if stream:
        return "".join(event.delta.text for event in answer if event.type == "content_block_delta")
    return answer.content[0].text


def ollama_chat(base, stream):
    answer = native.Client(base).chat(MODEL, MESSAGES, stream=stream, options={"num_predict": 4})
    chunks = answer if stream else [answer]
    return "".join(chunk.message.content for chunk in chunks)


def ollama_generate(base, stream):
    answer = native.Client(base).generate(MODEL, "Hi", stream=stream, options={"num_predict": 4})
    chunks = answer if stream else [answer]
    return "".join(chunk.response for chunk in chunks)


# Each asks for four tokens through one API, and returns the text that its official client reads.
CLIENTS = (openai_chat, openai_completions, openai_responses, anthropic_messages, ollama_chat, ollama_generate)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.slow
def test_the_official_clients_through_the_tap(url, stream):
    with tapped(url) as tap:
        assert native.Client(tap.url).list().models  # passed on, and not recorded
        for client in CLIENTS:
            text = client(tap.url, stream)
            summary = tap.next()
            recording = traces.load(Path(summary.trace))
            assert (recording.text, summary.findings, summary.error) == (text, [], None), client
            assert recording.request.messages[-1].content in ("Hi", "Name a colour.")
            assert (summary.ttft_ms is not None) == stream and recording.request.settings.max_tokens == 4
        openai_client(tap.url).embeddings.create(model=MODEL, input="Hi")
        assert (tap.next().path, tap.finished.empty()) == ("/v1/embeddings", True)
        native.Client(tap.url).generate("me/tiny", LONG, options={"num_predict": 1})
        assert "truncated_prompt" in tap.next().outcome


@pytest.mark.parametrize("texts", [["x" * 700], ["a" * 150, "b" * 150, "c" * 150, "d" * 150, "e" * 150]])
@pytest.mark.slow
def test_why_finds_a_cut_that_the_tap_could_not_see(url, texts):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    with tapped(url) as tap:
        client = openai.OpenAI(base_url=f"{tap.url}/v1", api_key="x")
        list(client.chat.completions.create(model="me/tiny", messages=messages, max_tokens=1, stream=True))
        assert "truncated_prompt" not in tap.next().outcome
    verdict = cli("why", "--json").json
    assert (verdict["verdict"], verdict["setting"]) == ("server", "context")
