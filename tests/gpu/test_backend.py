"""A test's name, without `test_`, is the word for it in the row that scripts/gpu.py prints."""

import math

import pytest

from support import seeing, small
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Message, Request
from tokenglass.engine.events import Batch, Token
from tokenglass.engine.worker.handles import inspection

ROUNDING = 0.05  # of a log-probability, between two ways to compute it
FIRST = [Message("user", PROSE[:300])]
SECOND = [*FIRST, Message("assistant", "Yes."), Message("user", "And?")]


def ask(engine, messages, listener=lambda event: None, conversation=None, **values):
    request = Request(messages, engine.settings.changed(values), conversation=conversation)
    return record(engine, Recording(request=request), listener)


def agree(reply, other):
    """Whether each of the likeliest first tokens of one reply is as likely in the other."""
    logprobs = {alternative.id: alternative.logprob for alternative in other.tokens[0].top}
    return all(abs(best.logprob - logprobs.get(best.id, -math.inf)) < ROUNDING for best in reply.tokens[0].top[:2])


@pytest.mark.parametrize("layers", ["auto", 4])
def test_placement(on_device, small_model, layers):
    with on_device(small_model, gpu_layers=layers) as engine:
        planned = engine.call(inspection.inspect, engine.settings)["memory"]["devices"]
        reply = ask(engine, [Message("user", "Hello")])
        on_cpu = ask(engine, [Message("user", "Hello")], device="none")
    assert reply.loaded.offload.layers == (small.LAYERS + 1 if layers == "auto" else layers)
    for estimate, obtained in zip(planned[1:], reply.loaded.memory[1:], strict=True):
        for part in ("weights", "cache", "compute"):
            assert estimate[part] == pytest.approx(getattr(obtained, part), rel=0.1), (obtained.device, part)
    assert agree(on_cpu, reply)


@pytest.mark.parametrize(("architecture", "watch"), [("llama", "auto"), ("llama", "layers"), ("gemma4", "auto")])
@pytest.mark.parametrize("is_stale", [False, True])
def test_embedding_path(on_device, tiny, plant, architecture, watch, is_stale):
    if is_stale:
        plant("stale=inp_per_layer_selected" if architecture == "gemma4" else "stale=embd")
    with on_device(tiny(architecture), watch=watch) as engine:
        ask(engine, FIRST)
        engine.reset()
        reply = ask(engine, [Message("user", "Another matter.")])
    matches = [reading.matches for batch in reply.batches for reading in batch.readings]
    assert len(matches) >= len(reply.tokens)
    assert set(matches) == ({True, False} if is_stale else {True})


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "jamba"])
def test_doctor(on_device, tiny, architecture):
    with on_device(tiny(architecture), context=256) as engine:
        results = list(examine(engine, engine.settings, ["state", "length", "backend.offload"], quick=True))
    assert {result.id: result.summary for result in results if result.status in ("fail", "warn")} == {}
    assert [result.summary for result in results if result.could_not_finish] == []
    assert results[-1].status == "pass"


@pytest.mark.parametrize("moment", [Batch, Token])
def test_cancelling(on_device, tiny, moment):
    long_prompt = [Message("user", (PROSE * 20)[:6000])]
    with on_device(tiny(context=8192), context=8192, batch=64) as engine:
        engine.interval = 0
        cancelled = ask(
            engine, long_prompt, lambda event: isinstance(event, moment) and engine.cancel(), max_tokens=2000
        )
        after = ask(engine, long_prompt)
        engine.reset()
        fresh = ask(engine, long_prompt)
    assert cancelled.finish_reason == "cancelled"
    assert after.cached_tokens > 0
    assert agree(after, fresh)


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "jamba"])
def test_resuming(on_device, tiny, architecture):
    with on_device(tiny(architecture)) as earlier:
        ask(earlier, FIRST, conversation="c")
        wanted = ask(earlier, SECOND)
    with on_device(tiny(architecture)) as later:
        resumed = ask(later, SECOND, conversation="c")
    assert resumed.prompt.loaded > 300
    assert agree(resumed, wanted)


def test_images(on_device, tiny_eyes, tmp_path):
    question = [seeing.asking(seeing.noise(tmp_path / "noise.png"))]
    with on_device(**tiny_eyes()) as engine:
        reply = ask(engine, question)
        on_cpu = ask(engine, question, device="none")
    assert reply.prompt.projector_device != "CPU"
    assert agree(reply, on_cpu)


@pytest.mark.parametrize("is_planted", [False, True])
def test_why(on_device, tiny, plant, is_planted):
    if is_planted:
        plant("layer=2 offloaded")
    with on_device(tiny(), context=256, max_tokens=4) as engine:
        verdict = explain(engine, ask(engine, [Message("user", "hi")]))
    blamed = (verdict.verdict, verdict.first_layer, verdict.flag)
    if is_planted:
        assert blamed == ("runtime", 2, "-ngl 2")
    else:
        assert "computation" in verdict.ruled_out
