"""Models whose cache cannot be rewound: recurrent (Mamba), hybrid (Jamba) and sliding-window (Gemma 4)."""

import random

import pytest

from support.tiny import FORGETFUL
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.events import RESTORE, Progress
from tokenglass.engine.worker import checkpoints

OPTIONS = {"threads": 1, "max_tokens": 6, "ignore_eos": True, "seed": 1, "batch": 64, "ubatch": 32}
OPENING = len("\n<think>\n\n</think>\n\n")  # the tokens at the end of a prompt that the next one may lack


@pytest.fixture(scope="module", params=["mamba", "jamba", "gemma4"])
def engines(request, tiny):
    model = tiny(request.param, template=FORGETFUL)
    with Engine(model=model, **OPTIONS) as engine, Engine(model=model, reuse_context=False, **OPTIONS) as fresh:
        yield engine, fresh


def chat(*texts):
    return [Message("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]


def ask(engine, messages, listener=lambda _: None, **values):
    return record(engine, Recording(request=Request(messages, engine.settings.changed(values))), listener)


def logprobs(reply):
    return [each.logprob for token in reply.tokens for each in token.top]


def test_a_turn_an_edit_and_a_retry_prefill_from_the_last_boundary(engines):
    engine, fresh = engines
    engine.reset()
    long = {"max_tokens": 300}  # so that a window has moved on
    first = ask(engine, chat("a" * 300), **long)
    turn = chat("a" * 300, "reply", "b" * 100)
    second = ask(engine, turn, **long)
    retry = ask(engine, turn, **long)
    edited = chat("a" * 300, "reply", "c" * 100)
    edit = ask(engine, edited)
    assert (first.cached_tokens, second.cached_tokens) == (0, first.prompt_tokens - OPENING)
    assert retry.cached_tokens == retry.prompt_tokens - OPENING
    assert edit.prompt_tokens - edit.cached_tokens == len("\n") + 100 + 3 + len("assistant") + OPENING
    assert "checkpoint" in retry.prompt.miss
    for reply, messages in ((second, turn), (retry, turn), (edit, edited)):
        new = ask(fresh, messages)
        assert logprobs(reply)[:60] == pytest.approx(logprobs(new), abs=0.02)
    assert engine.preview(Request(edited, engine.settings)).cached == ask(engine, edited).cached_tokens


@pytest.mark.slow
def test_every_reply_of_a_wandering_chat_replays_exactly(engines):
    engine, other = engines
    engine.reset()
    chooser = random.Random(0)
    texts = ["start " * 20]
    replies = []
    for number in range(14):
        replies.append(ask(engine, chat(*texts), max_tokens=chooser.choice([4, 280])))
        move = chooser.choice(["turn", "turn", "retry", "edit", "back"])
        texts = {"turn": [*texts, "ok", "q" * 40], "retry": texts, "back": texts[:-2] or texts}.get(
            move, [*texts[:-1], f"edit {number} " * 5]
        )
    assert any(step.outputs == RESTORE for step in replies[-1].prompt.history)
    for reply in replies:
        again = []
        assert replay(other, traces.load(reply.trace), {}, again.append).identical
        assert [each.logprob for event in again for each in getattr(event, "top", ())] == logprobs(reply)
    assert explain(other, traces.load(replies[-1].trace)).evidence["max_kl"] < 1e-3


def test_a_cancelled_prefill_keeps_the_checkpoint(engines):
    engine, fresh = engines
    engine.reset()
    first = ask(engine, chat("a" * 100))
    turn = chat("a" * 100, "reply", "b" * 1700)
    ask(engine, turn, lambda event: isinstance(event, Progress) and event.done and engine.cancel())
    again = ask(engine, turn)
    assert again.cached_tokens >= first.prompt_tokens - OPENING
    assert logprobs(again) == pytest.approx(logprobs(ask(fresh, turn)), abs=0.02)


def test_the_doctor_passes_checkpoints_and_uses_them(engines):
    results = {each.id: each for each in examine(engines[1], engines[1].settings, ["state"], True)}
    assert {each.status for each in results.values()} == {"pass"}
    assert results["state.rewind"].evidence["cached"] > 0 < results["state.edit"].evidence["cached"]


def test_without_checkpoints_the_whole_chat_is_prefilled(tiny):
    with Engine(model=tiny("jamba", template=FORGETFUL), checkpoints=0, **OPTIONS) as engine:
        ask(engine, chat("a" * 100))
        assert ask(engine, chat("a" * 100, "reply", "b")).cached_tokens == 0


def test_a_checkpoint_that_restores_wrongly_is_found_and_blamed(tiny, plant):
    plant("checkpoint")
    with Engine(model=tiny("jamba", template=FORGETFUL), **OPTIONS) as engine:
        assert [each.status for each in examine(engine, engine.settings, ["state.rewind"], True)] == ["fail"]
        ask(engine, chat("a" * 50))
        found = explain(engine, ask(engine, chat("a" * 50)))
    assert (found.verdict, found.setting, found.flag) == ("runtime", "checkpoints", "--ctx-checkpoints 0")


def test_checkpoints_are_bounded_in_number_and_bytes(monkeypatch):
    kept = checkpoints.Checkpoints(3)
    for length in range(10, 60, 10):
        kept.add(length, bytearray(100))
    assert (list(kept.states), kept.latest(39), kept.latest(9)) == ([10, 40, 50], 10, 0)
    monkeypatch.setattr(checkpoints, "BYTES_LIMIT", 150)
    kept.add(60, bytearray(100))
    assert list(kept.states) == [60]
