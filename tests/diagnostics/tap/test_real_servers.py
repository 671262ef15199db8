"""The official clients through the tap, against a real llama-server and a real Ollama that reason and call tools.

These servers do break some of their APIs. So the tap must find a violation exactly where the client chokes.
"""

from pathlib import Path

import httpx
import pytest

from support import apis, official, reciter
from support.apis import CALLS, QUESTION
from support.server import llama_server, ollama
from support.tapping import faults, tapped
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.why import explain
from tokenglass.engine.remote.endpoint import Endpoint

pytestmark = pytest.mark.slow

ANSWER = "The tide comes in twice a day, and goes out again in between."
REPLIES = {
    "talk": reciter.reply(ANSWER, reasoning="They ask about the sea, so I will keep it short."),
    "call": reciter.reply("Let me look.\n", CALLS, reasoning="Two files are named."),
}
LIMITS = {
    apis.chat: lambda limit: {"max_tokens": limit},
    apis.responses: lambda limit: {"max_output_tokens": limit},
    apis.messages: lambda limit: {"max_tokens": limit},
    apis.ollama_chat: lambda limit: {"options": {"num_predict": limit}},
}


@pytest.fixture(scope="module", params=["llama-server", "ollama"])
def servers(request, tmp_path_factory, llama_cpp_models):
    """By the name of each reply: the URL of the server that recites it, and its model's name there."""
    folder = tmp_path_factory.mktemp("reciters")
    template = (llama_cpp_models / "templates" / "Qwen-Qwen3-0.6B.jinja").read_text()
    files = {name: reciter.write(folder / f"{name}.gguf", text, template) for name, text in REPLIES.items()}
    if request.param == "ollama":
        models = {name: f'{file}\nTEMPLATE """{reciter.OLLAMA_TEMPLATE}"""' for name, file in files.items()}
        with ollama(folder, **models) as url:
            yield {name: (url, f"me/{name}") for name in files}
    else:
        with (
            llama_server(files["talk"], "-c", 2048, threads=1) as talking,
            llama_server(files["call"], "-c", 2048, threads=1) as calling,
        ):
            yield {"talk": (talking, "talk.gguf"), "call": (calling, "call.gguf")}


def is_ollama(model):
    return model.startswith("me/")


@pytest.mark.parametrize("name", REPLIES)
def test_a_violation_is_found_exactly_where_the_official_client_chokes(servers, name):
    url, model = servers[name]
    makers = [make for make in LIMITS if is_ollama(model) or make is not apis.ollama_chat]
    requests = [(make, stream, limit) for make in makers for stream in (True, False) for limit in (3, 200)]
    with tapped(url) as tap:
        for make, stream, limit in requests:
            sample = make("", CALLS if name == "call" else (), stream=stream)
            read = official.read(tap.url, sample.path, sample.request | {"model": model} | LIMITS[make](limit))
            summary = tap.next()
            kinds = {kind for kind, _ in faults(summary)}
            case = (sample.path, stream, limit, read, summary.findings)
            assert kinds <= {"protocol_violation"} and summary.context in (512, 2048), case
            if limit > 3:  # a reply that is cut in its reasoning ends before the client meets the fault
                assert bool(kinds) == isinstance(read, Exception), case
            if limit > 3 and not kinds:
                assert summary.calls == ["read", "read"] if name == "call" else summary.reply == ANSWER, case
            assert not kinds or make is apis.responses, case


def verdict_on(url, path, body):
    with tapped(url) as tap:
        httpx.post(tap.url + path, json=body, trust_env=False)
        summary = tap.next()
    with Endpoint(url=url) as endpoint:
        return summary, explain(endpoint, traces.load(Path(summary.trace)))


def test_why_finds_nothing_in_a_sound_exchange_that_it_probes(servers, sound_file):
    url, model = servers["call"]
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.md"}'}}
    past = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "Empty."}]
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION, *past]
    body = apis.chat("", CALLS).request | {"model": model, "messages": messages, "seed": 5}
    _, found = verdict_on(url, "/v1/chat/completions", body)
    assert found.verdict == "healthy" and {"delivery", "seed", "streaming"} <= set(found.ruled_out), found


def test_why_shows_that_a_cut_response_is_called_completed(servers, sound_file):
    url, model = servers["talk"]
    summary, found = verdict_on(url, "/v1/responses", {"model": model, "input": "Hi", "max_output_tokens": 3})
    assert (summary.findings, found.verdict, found.cause) == ([], "server", "protocol"), found


def test_a_prompt_of_tools_that_ollama_cuts(servers):
    url, model = servers["call"]
    if not is_ollama(model):
        pytest.skip("llama-server refuses a prompt that does not fit")
    tool = {"type": "function", "function": {"name": "read", "description": "x" * 600, "parameters": apis.PARAMETERS}}
    with tapped(url) as tap:
        official.read(tap.url, "/v1/chat/completions", apis.chat().request | {"model": model, "tools": [tool]})
        assert ("truncated_prompt", None) in faults(tap.next())


def test_the_doctor_passes_their_chat_and_warns_of_their_responses(servers):
    url, model = servers["talk"]
    with Endpoint(url=url, model=model) as endpoint:
        statuses = {result.id: result.status for result in examine(endpoint, endpoint.settings, ["protocol"])}
    assert statuses.pop("protocol.embeddings") == ("fail" if is_ollama(model) else "skip")  # it reads no text
    assert "fail" not in statuses.values(), statuses
    assert [statuses[f"protocol.{api}"] for api in ("chat", "messages", "responses")] == ["pass", "pass", "warn"]
    assert statuses["protocol.native"] == ("pass" if is_ollama(model) else "skip")
