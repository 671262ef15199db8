import random
import re
import shutil
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from support import Process, posix_only
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Engine, EngineError, InputError, Message, Reply, Request
from tokenglass.engine.events import Batch, Progress, Token


def cancelled_at(engine, prompt, when, **values):
    reply = Reply()
    for event in engine.stream(prompt, **values):
        reply.add(event)
        if when(event):
            engine.cancel()
    return reply


def same_logits(first, second, tolerance=2e-3):
    mine, theirs = ({each.id: each.logprob for each in reply.tokens[0].top} for reply in (first, second))
    leaders = list(mine)[:5]  # lower down, near-ties may swap places with tokens outside the list
    return [theirs.get(token) for token in leaders] == pytest.approx([mine[token] for token in leaders], abs=tolerance)


def test_f16_reproduces_transformers(starter_f16, transformers, threads):
    with Engine(model=str(starter_f16), threads=threads, temperature=0, max_tokens=24) as engine:
        for case in transformers["greedy"]:
            reply = engine.chat(case["prompt"])
            assert (reply.prompt.ids, reply.ids) == (case["prompt_ids"], case["greedy_ids"])
            assert [token.logprob for token in reply.tokens] == pytest.approx(case["logprobs"], abs=0.05)


def test_a_reset_leaves_nothing_behind(engine):
    first = engine.chat("Name three rivers.", seed=5, max_tokens=12)
    engine.reset()
    engine.chat("What is bread made of?", max_tokens=6)
    engine.reset()
    again = engine.chat("Name three rivers.", seed=5, max_tokens=12)
    assert (again.ids, again.cached_tokens) == (first.ids, 0)
    assert [token.logprob for token in again.tokens] == [token.logprob for token in first.tokens]


def test_a_follow_up_prefills_only_what_is_new(engine):
    chat = [Message("user", "Hi there")]
    first = engine.chat(chat, temperature=0)
    assert first.finish_reason == "stop"
    second = engine.chat([*chat, Message("assistant", first.text), Message("user", "Tell me a story.")], max_tokens=4)
    assert second.cached_tokens == first.kv_used == first.prompt_tokens + first.completion_tokens - 1
    prefilled = [token for batch in second.batches if batch.phase == "prefill" for token in batch.tokens]
    assert prefilled == second.prompt.ids[first.kv_used :]
    assert second.tokens_per_second == pytest.approx(3000 / (second.tokens[-1].time - second.ttft_ms))


def test_stop_strings_hold_text_back_and_end_the_reply(engine):
    reply = engine.chat("What is the capital of France?", temperature=0, stop=["of Fr", "capital city"])
    assert (reply.text, reply.finish_reason) == ("The capital ", "stop")
    assert [token.held for token in reply.tokens[:3]] == ["", "capital", "of"]


def test_a_reply_continues_from_its_tokens(engine):
    chat = [Message("user", "Hi there")]
    whole = engine.chat(chat, temperature=0)
    rest = Reply()
    for event in engine.generate(Request(chat, engine.settings.changed(temperature=0), prefix_ids=whole.ids[:3])):
        rest.add(event)
    assert (rest.text, rest.ids) == (whole.text, whole.ids[3:])


def test_a_character_that_the_vocabulary_lacks_is_reported(engine):
    assert "U+0004" in engine.chat("a\x04b", max_tokens=0).notices[0]
    assert engine.chat("埼玉 🙂 é\tx", max_tokens=0).notices == []


@pytest.fixture(params=["llama", "gemma4", "mamba"])
def small(request, tiny):
    values = {"context": 512, "batch": 64, "ubatch": 32, "max_tokens": 8, "ignore_eos": True, "flash_attn": "off"}
    with Engine(model=tiny(request.param), threads=1, **values) as engine:
        engine.interval = 0
        yield engine


def test_a_seed_is_random_unless_given_and_always_reported(small):
    first = small.chat("hi")
    second = small.chat("hi")
    assert first.prompt.seed != second.prompt.seed
    assert small.chat("hi", seed=first.prompt.seed).ids == first.ids


def test_an_edit_gives_a_fresh_contexts_logits_whether_or_not_the_cache_can_rewind(small):
    small.chat(PROSE[:400])
    edited = small.chat(PROSE[:60] + "!")
    rewinds = edited.loaded.architecture == "llama"
    assert (edited.cached_tokens > 60, "cannot be rewound" in edited.prompt.miss) == (rewinds, not rewinds)
    assert same_logits(edited, small.chat(PROSE[:60] + "!", reuse_context=False))


@pytest.mark.parametrize("values", [{}, {"reuse_context": False}], ids=["reuse", "no reuse"])
def test_the_preview_is_the_plan_that_the_request_then_follows(small, values):
    chat = [Message("user", PROSE[:200])]
    answer = Message("assistant", small.chat(chat, **values).text)
    for messages in ([*chat, answer, Message("user", "more")], *[[Message("user", PROSE[:26] + "!")]] * 2):
        request = Request(messages, small.settings.changed(values))
        previews = [small.preview(request) for _ in range(2)]
        reply = small.chat(request.messages, **values)
        assert {(each.tokens, each.cached) for each in previews} == {(reply.prompt_tokens, reply.cached_tokens)}
        assert sum(len(batch.tokens) for batch in reply.batches if batch.phase == "prefill") == (
            reply.prompt_tokens - reply.cached_tokens
        )


@pytest.mark.parametrize("first", ["count", "preview", "load"])
def test_a_notice_waits_for_someone_to_hear_it_and_comes_once(tiny, first):
    with Engine(model=tiny(), threads=1, gpu_layers=3, device="none", max_tokens=1) as engine:
        arguments = {"count": ["hi"], "preview": [Request([Message("user", "hi")], engine.settings)], "load": []}
        getattr(engine, first)(*arguments[first])
        notices = [engine.chat("hi").notices for _ in range(2)]
    assert (len(notices[0]), "3 layers was requested" in notices[0][0], notices[1]) == (1, True, [])


def test_the_markers_follow_the_template(tiny, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("Q: {{ messages[0].content }}")
    with Engine(model=tiny(), threads=1, max_tokens=1) as engine:
        replies = [engine.chat("hi", template=name) for name in (None, str(template), None)]
    assert ["<|im_start|>" in reply.loaded.special_tokens for reply in replies] == [True, False, True]


def test_a_long_prompt_is_prefilled_in_chunks_with_progress(small):
    events = list(small.stream("x" * 200, raw=True))
    sizes = [len(event.tokens) for event in events if isinstance(event, Batch) and event.phase == "prefill"]
    assert sizes == [32] * 6 + [8]
    assert [e.done for e in events if isinstance(e, Progress) and "prompt" in e.label] == [0, 64, 128, 192]


def test_a_full_context_ends_the_reply(small):
    reply = small.chat("x" * 500, raw=True, max_tokens=-1)
    assert (reply.finish_reason, reply.kv_used, reply.completion_tokens) == ("context", 512, 13)


@pytest.mark.parametrize("kind", [Progress, Token], ids=["prefill", "decode"])
def test_the_turn_after_a_cancel_is_right(engine, kind):
    prompt = PROSE[:1500] if kind is Progress else "Count to fifty."
    expected = engine.chat("Name a colour.", temperature=0, max_tokens=4)
    stopped = cancelled_at(engine, prompt, lambda event: isinstance(event, kind), max_tokens=500, ignore_eos=True)
    assert stopped.finish_reason == "cancelled"
    assert (stopped.kv_used < stopped.prompt_tokens) == (kind is Progress)
    assert same_logits(engine.chat("Name a colour.", max_tokens=1), expected, 0.3)


def test_abandoning_a_stream_cancels_it(engine):
    events = engine.stream("Count to fifty.", max_tokens=400, ignore_eos=True)
    next(event for event in events if isinstance(event, Token))
    events.close()
    reply = engine.chat("What is the capital of France?", temperature=0)
    assert "Paris" in reply.text
    assert int(re.search(r"the (\d+) cached tokens", reply.prompt.miss)[1]) < 400


def test_a_native_abort_gives_its_reason_and_the_next_request_starts_again(tiny, plant):
    plant("layer=1 batch_over=50 abort")
    with Engine(model=tiny(), threads=1, max_tokens=2, ignore_eos=True) as engine:
        with pytest.raises(EngineError, match=r"(SIGABRT|abort).*GGML_ASSERT\(planted\) failed"):
            engine.chat("x" * 100)
        assert len(engine.chat("hi").tokens) == 2


def test_the_worker_ends_when_its_parent_is_killed(tiny):
    code = f"from tokenglass.engine import Engine; e = Engine(model={tiny()!r}); e.load(); print(e.pid); input()"
    with Process([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    _, alive = psutil.wait_procs([worker], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@posix_only("a file that can be replaced while it is mapped")
def test_a_replaced_model_file_is_loaded_anew(tiny, tmp_path):
    with Engine(model=str(shutil.copyfile(tiny(), tmp_path / "m.gguf")), threads=1) as engine:
        assert engine.load().architecture == "llama"
        shutil.copyfile(tiny("mamba"), tmp_path / "new.gguf").replace(tmp_path / "m.gguf")
        assert engine.load().architecture == "mamba"


def test_settings_are_reported_as_obtained(tiny):
    with Engine(model=tiny(), threads=1, context=300, ubatch=16, flash_attn="off", gpu_layers=3, device="none") as e:
        reply = e.chat("hi", max_tokens=1)
        loaded = reply.loaded
        assert (loaded.context, loaded.ubatch, loaded.flash_attn, loaded.kv_bytes) == (512, 16, False, 512 * 4 * 256)
        assert (loaded.offload.requested, loaded.offload.layers, loaded.offload.total) == (3, 0, 5)
        assert any("3 layers was requested, but 0" in notice for notice in reply.notices)
        assert e.chat("hi", max_tokens=1, cache_type_k="q8_0").loaded.kv_bytes < loaded.kv_bytes
        with pytest.raises(InputError, match="flash_attn"):
            e.chat("hi", cache_type_v="q8_0")


def test_a_context_that_cannot_fit_is_refused_with_one_that_can(engine):
    with pytest.raises(InputError, match=r"-c \d+ would fit"):
        engine.chat("hi", context=16_000_000)


def test_memory_does_not_grow_with_context_times_vocabulary(tiny):
    with Engine(model=tiny(vocabulary=256_000), threads=1, max_tokens=2) as engine:
        engine.chat("hi")
        before = psutil.Process(engine.pid).memory_info().rss
        engine.chat("x" * 2000, raw=True)
        assert psutil.Process(engine.pid).memory_info().rss - before < 100e6  # every row of logits would be 2 GB


def test_drafting_changes_the_batches_and_not_the_tokens(starter_f16, threads):
    prompt = f"{PROSE[:200]}\n\nThe same text again:\n\n{PROSE[:30]}"
    with Engine(model=str(starter_f16), threads=threads, raw=True, seed=3, temperature=0.4, max_tokens=30) as engine:
        drafted = engine.chat(prompt, draft="lookup")
        plain = engine.chat(prompt, draft="off")
    assert (drafted.ids, drafted.kv_used) == (plain.ids, plain.kv_used)
    assert sum(token.drafted for token in drafted.tokens) == drafted.done.accepted > 10
    assert len(drafted.batches) < len(plain.batches) - 10


def test_a_rejected_draft_is_taken_back(small):
    """The negative penalty makes even a random model go on with z, where the context suggests other letters."""
    prompt = "".join(f"{'z' * 12}{letter}" for letter in "abc") + "z" * 12
    values = {"raw": True, "temperature": 0, "max_tokens": 40, "presence_penalty": -100, "repeat_last_n": 1}
    drafted = small.chat(prompt, **values)
    plain = small.chat(prompt, draft="off", **values)
    assert drafted.ids == plain.ids
    assert drafted.done.drafted > drafted.done.accepted > 0


@pytest.mark.slow
def test_five_hundred_mixed_turns_end_flat_and_right(small):
    choose = random.Random(0)
    messages = []
    memory = []
    endings = Counter()
    for turn in range(500 if "llama" in small.load().name else 40):
        action = choose.choices(["ask", "cancel", "edit", "reset"], [12, 3, 3, 1])[0]
        if action == "reset":
            small.reset()
        messages = messages[: choose.randrange(len(messages) // 2 + 1) * 2] if action == "edit" else messages
        messages = [*messages, Message("user", PROSE[turn : turn + choose.randrange(5, 150)])]
        endless = {"max_tokens": -1} if action == "cancel" else {}
        reply = cancelled_at(small, messages, lambda e, a=action: a == "cancel" and isinstance(e, Batch), **endless)
        endings[action, reply.finish_reason] += 1
        messages.append(Message("assistant", reply.text))
        memory.append(psutil.Process(small.pid).memory_info().rss)
    assert endings["cancel", "cancelled"] > endings["cancel", "context"]
    assert all(action == "cancel" for action, ending in endings if ending == "cancelled")
    assert sum(len(step.tokens) for step in reply.prompt.history) < 6 * 512
    assert memory[-1] - memory[len(memory) // 4] < 3e6
    used = small.chat([*messages, Message("user", "hi")])
    fresh = Reply()
    for event in small.generate(Request([], small.settings, prompt_ids=used.prompt.ids, history=[])):
        fresh.add(event)
    assert same_logits(used, fresh, 0.02)
