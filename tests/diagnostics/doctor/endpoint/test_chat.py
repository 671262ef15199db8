"""A real llama-server passes, and each failure committed in front of it fails the right check."""

import random

import pytest

from support import proxy as faults
from support.proxy import Upstream, plain, proxy, rewriting
from support.server import llama_server, scripted, stream
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.doctor.table import selected
from tokenglass.engine.remote.endpoint import Endpoint

IDS = [check.id for check in selected("server")]
TEXT = [name for name in IDS if name.startswith(("detokenizer", "template")) and name != "detokenizer.stream"]


@pytest.fixture(scope="module")
def upstream(starter, threads):
    with llama_server(starter, "-c", 512, threads=threads) as url:
        yield Upstream(url)


@pytest.fixture
def run(upstream, threads):
    def run(fault, only=(), reference=None):
        with proxy(upstream, fault) as server, Endpoint(url=server.url, threads=threads) as endpoint:
            results = list(examine(endpoint, endpoint.settings, only, True, reference=reference))
        assert all(bool(result.reproduce) == (result.status == "fail") for result in results)
        return {result.id: result for result in results}

    return run


def having(results, *statuses):
    return [name for name, result in results.items() if result.status in statuses]


@pytest.mark.slow
def test_a_healthy_server_passes(run, starter):
    results = run(faults.healthy, reference=str(starter))
    assert list(results) == IDS and results["protocol.chat"].status == "pass"
    # The proxy speaks no other API. tap/test_real_servers.py has those.
    results = {name: result for name, result in results.items() if not name.startswith("protocol")}
    unable = [name for name in results if name.startswith(("vision", "tools", "reasoning")) and name != "tools.schema"]
    assert having(results, "fail", "warn", "skip") == [*unable, "embedding.batch", "embedding.long_input"], results
    assert not having(results, "fail", "warn")


def test_figures_of_a_real_reply(upstream):
    with Endpoint(url=upstream.url, temperature=0, max_tokens=4) as endpoint:
        reply = endpoint.chat("Describe the sea.")
        assert endpoint.count(reply.text) == reply.completion_tokens == 4
    assert reply.loaded.context == 512 and reply.tokens_per_second > 0 and reply.tokens[0].top


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (faults.split_character, "detokenizer.split_characters"),
        (faults.dropped_character, "detokenizer.dropped_characters"),
        (rewriting(str.strip), "detokenizer.dropped_characters"),
        (faults.marker_leak, "detokenizer.markers"),
        (faults.mojibake, "detokenizer.mojibake"),
        (rewriting(lambda text: text.replace("Tokyo", "Tokyo<|im_end|>")), "template.special_tokens"),
        (plain(faults.healthy, usage=False), None),
        (plain(faults.split_character, usage=False), "detokenizer.split_characters"),
        (plain(rewriting(lambda text: text.replace("埼", "\ufffd"))), "detokenizer.split_characters"),
        (
            rewriting(lambda text: text.replace("埼", "\udce5").replace("玉", "\udc9f\udcbc玉")),
            "detokenizer.split_characters",
        ),
        (plain(faults.dropped_character), "detokenizer.dropped_characters"),
    ],
)
@pytest.mark.slow
def test_damaged_text(run, fault, check):
    results = run(fault, TEXT)
    assert having(results, "fail", "warn") == ([check] if check else []), results


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (rewriting(str.strip, lambda body: body["stream"]), "detokenizer.stream"),
        (faults.looping_after(1), "state.repeat"),
        (plain(faults.looping_after(1)), "state.repeat"),
        (faults.lagging(), "state.repeat"),
        (faults.lagging(), "state.isolation"),
        (faults.ignoring("stop"), "sampler.stop"),
        (faults.ignoring("frequency_penalty"), "sampler.penalties"),
        (faults.reseeding(), "sampler.seed"),
        (faults.reseeding(temperature=1), "sampler.greedy"),
        (lambda body, forward: forward({**body, "max_tokens": 20}), "sampler.max_tokens"),
    ],
)
@pytest.mark.slow
def test_faults(run, fault, check):
    result = run(fault, [check])[check]
    assert result.status == "fail", result


def test_state_that_spoils_late(run):
    assert having(run(faults.looping_after(6), ["state"]), "fail") == ["state.lasting"]


@pytest.mark.slow
def test_the_sweep_brackets_the_length(run):
    result = run(faults.looping_past(60), ["length.sweep"])["length.sweep"]
    assert result.status == "fail", result
    assert result.evidence["last_good_words"] <= 60 - 12 < result.evidence["first_bad_words"]  # 12 are not filler


def test_a_model_that_fades_is_not_blamed_on_the_server():
    def weak(body):
        text = body["messages"][-1]["content"]
        return (
            stream(*[" again"] * 24)
            if random.Random(text).random() < len(text.split()) / 700 - 0.1
            else stream("It is walrus.")
        )

    with scripted(weak) as server, Endpoint(url=server.url) as endpoint:
        assert [each.status for each in examine(endpoint, endpoint.settings, ["length.sweep"])] == ["warn"]


@pytest.mark.parametrize("hide", [False, True])
def test_silent_truncation(run, hide):
    results = run(faults.truncating(40, hide=hide), ["length"])
    assert having(results, "fail") == ["length.truncation"], results


def test_the_reference_names_the_first_implausible_token(run, starter):
    swapped = rewriting(lambda text: text.replace(" three", " umbrella"))
    result = run(swapped, ["backend"], str(starter))["backend.reference"]
    assert (result.status, result.evidence["first_token"], result.evidence["token"]) == ("fail", 2, " umbrella")
