"""The causes that only a server has, or that need a scripted model. test_scenarios.py has those of both subjects."""

import json
from contextlib import contextmanager

import pytest

from support import damage
from support.proxy import Upstream, ignoring, marker_leak, proxy, split_character
from support.server import Response, event, llama_server, ollama, scripted, serve, stream
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.doctor.endpoint.prompts import filler
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.engine.remote.endpoint import Endpoint

LOOP = stream(*[" again"] * 90)
FINE = stream("A", " fine", " reply.")
CAPITAL = "What is the capital of France?"


def judge(backend, text=CAPITAL, **options):
    recording = record(backend, Recording(request=Request([Message("user", text)], backend.settings)))
    return explain(backend, traces.load(recording.trace), **options)


def judge_server(url, text=CAPITAL, **values):
    with Endpoint(url=url, **{"seed": 1, "max_tokens": 16} | values) as endpoint:
        return judge(endpoint, text)


def test_greedy_decoding_is_blamed_for_a_loop_that_sampling_ends():
    with scripted(lambda body: FINE if body["temperature"] else LOOP) as server:
        found = judge_server(server.url, temperature=0, max_tokens=-1)
    assert (found.verdict, found.cause, found.setting) == ("sampling", "draw", "temperature")


@contextmanager
def trained_on(tokens, answer):
    """A server that tells its model's trained length, and counts a word as a token."""

    def respond(path, body):
        if body is None:
            return {"data": [{"id": "tiny", "meta": {"n_ctx_train": tokens}}]}
        if not path.endswith("completions"):
            return Response({"error": "not found"}, 404)
        words = len(body["messages"][-1]["content"].split())
        *chunks, done = FINE if body.get("max_tokens") == 1 else answer(words)
        usage = {"choices": [], "usage": {"prompt_tokens": words, "completion_tokens": len(chunks) - 1}}
        return [*chunks, event(usage), done]

    with serve(respond) as server:
        yield server.url


@pytest.mark.parametrize("only_when_long", [True, False])
def test_the_trained_length_is_blamed_only_if_a_shorter_prompt_ends_the_fault(only_when_long):
    with trained_on(400, lambda words: FINE if only_when_long and words < 400 else LOOP) as url:
        found = judge_server(url, " ".join(filler(600)), max_tokens=-1)
    assert (found.cause == "trained_length") == only_when_long, found.steps
    assert ("trained_length" in found.ruled_out) != only_when_long


@pytest.fixture(scope="module")
def upstream(starter):
    with llama_server(starter, "-c", 1024, threads=1) as url:
        yield Upstream(url)


@pytest.mark.slow
def test_a_server_that_garbles_a_character_is_blamed_for_its_decoding(upstream, sound_file):
    with proxy(upstream, split_character) as server:
        found = judge_server(server.url, "Say it.", grammar='root ::= "I live in 埼玉県."')
    assert (found.verdict, found.cause) == ("server", "decoding"), found.steps


@pytest.mark.slow
def test_a_broken_character_that_the_request_forces_is_not_the_servers(upstream, sound_file):
    found = judge_server(upstream.url, "Say it.", grammar='root ::= "I live in \ufffd玉県."')
    assert ("decoding" in found.ruled_out, found.cause) == (True, "grammar"), found.steps


@pytest.mark.slow
def test_a_server_that_leaks_markers_decodes_wrongly(upstream):
    with proxy(upstream, marker_leak) as server:
        found = judge_server(server.url)
    assert (found.verdict, found.cause, "decodes" in found.summary) == ("server", "computation", True), found.steps


@pytest.mark.slow
def test_a_server_that_ignores_a_schema_is_blamed_and_one_that_enforces_it_is_not(upstream, sound_file):
    schema = json.dumps({"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]})
    with proxy(upstream, ignoring("response_format")) as server:
        found = judge_server(server.url, json_schema=schema, max_tokens=64)
    assert (found.verdict, found.cause) == ("server", "constraint"), found.steps
    assert judge_server(upstream.url, json_schema=schema, max_tokens=64).verdict == "healthy"


@pytest.mark.slow
def test_a_built_in_template_of_another_family_is_blamed(starter, sound_file):
    with llama_server(starter, "-c", 512, "--no-jinja", "--chat-template", "llama3", threads=1) as url:
        found = judge_server(url)
    assert (found.verdict, found.cause) == ("setup", "template"), found.steps


@pytest.mark.slow
def test_ollamas_wrong_template_is_blamed_and_its_penalty_is_not(starter, tmp_path, sound_file):
    models = {
        "foreign": f'{starter}\nTEMPLATE "[INST] {{{{ .Prompt }}}} [/INST]"',
        "strict": f"{starter}\nPARAMETER repeat_penalty 1.5",
    }
    with ollama(tmp_path, **models) as url:
        foreign = judge_server(url, model="me/foreign")
        strict = judge_server(url, model="me/strict")
    assert (foreign.verdict, foreign.cause, "Modelfile" in foreign.advice) == ("server", "template", True), (
        foreign.steps
    )
    assert (strict.verdict, strict.headline) == ("healthy", "the server computes correctly"), strict.reasons


@pytest.mark.slow
def test_whitespace_that_differs_from_the_originals_is_told_and_not_blamed(starter, tmp_path, sound_file):
    template = (
        read_header(starter).metadata["tokenizer.chat_template"].replace("'<|im_end|>' + '\n'", "'<|im_end|>' + '\n\n'")
    )
    file = damage.rewrite(starter, tmp_path / "spaced.gguf", {"tokenizer.chat_template": template})
    with Engine(model=str(file), threads=1, max_tokens=8, seed=1) as engine:
        found = judge(engine, original=STARTER)
    assert found.verdict == "healthy" and any("whitespace" in flaw for flaw in found.flaws), found.flaws
