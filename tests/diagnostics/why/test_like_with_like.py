"""A real llama-server is compared only with what it ran, and only on what it wrote."""

import httpx
import pytest

from support import cli, damage
from support.server import llama_server
from support.tapping import tapped
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.why import explain
from tokenglass.engine import InputError
from tokenglass.engine.remote.endpoint import Endpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sound_file")]

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def url(starter):
    with llama_server(starter, "-c", 256, "-np", 1, threads=1) as address:
        yield address


def ask(url, messages=CAPITAL, headers=None, **fields):
    """Another client's greedy request, as the tap records it."""
    body = {"messages": messages, "temperature": 0, "max_tokens": 10, **fields}
    with tapped(url) as tap:
        httpx.post(f"{tap.url}/v1/chat/completions", json=body, headers=headers, timeout=60).raise_for_status()
        return traces.load(traces.find(tap.next().trace))


def judge(url, recording, **options):
    with Endpoint(url=url) as endpoint:
        return explain(endpoint, recording, **options)


@pytest.mark.parametrize("stream", [True, False])
def test_a_prefill_that_is_sent_back_is_not_taken_for_the_models_words(url, stream):
    messages = [{"role": "user", "content": "Name three fruits."}, {"role": "assistant", "content": "Sure! Here: 1."}]
    found = judge(url, ask(url, messages, stream=stream))
    assert (found.verdict, found.headline, found.flaws) == ("healthy", "computed correctly", []), found.summary


def test_the_servers_own_file_is_used_in_place_of_another(url, starter, tmp_path):
    other = damage.copy(starter, tmp_path)
    damage.unpermute(other)
    found = judge(url, ask(url), model=str(other))
    assert (found.verdict, found.flaws[0].startswith("-m was not used")) == ("healthy", True)


def test_a_reply_that_filled_the_context_says_so(url):
    long_question = [{"role": "user", "content": "The cat sat on a mat by the door. " * 21 + "Tell a long story."}]
    found = judge(url, ask(url, long_question, max_tokens=200, ignore_eos=True))
    assert any("context was full" in flaw for flaw in found.flaws)


def test_a_reply_from_before_a_restart_is_not_said_to_be_computed_correctly(url, starter):
    with llama_server(starter, "-c", 256, "--rope-freq-base", 10, threads=1) as earlier:
        recording = ask(earlier)
    found = judge(url, recording)
    assert (found.verdict, "has changed" in found.summary) == ("inconclusive", True)


def test_a_server_that_now_runs_another_file_is_refused(url, tiny):
    recording = traces.load(traces.find(cli("run", "--url", url, "-n", 2, "--json", "Hi").json["trace"]))
    with llama_server(tiny(), threads=1) as later, pytest.raises(InputError, match=r"now runs tiny\.gguf"):
        judge(later, recording)


def test_a_missing_key_is_named(starter):
    with llama_server(starter, "-c", 256, "--api-key", "a-key-for-this-test", threads=1) as locked:
        found = judge(locked, ask(locked, headers={"Authorization": "Bearer a-key-for-this-test"}))
    assert "TOKENGLASS_API_KEY" in found.reasons["computation"]
