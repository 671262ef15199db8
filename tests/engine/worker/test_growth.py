"""Without -c, the context grows with the conversation. A tiny model's token is one character."""

import random
import string
from contextlib import closing

import pytest

from support import cli, posix_only, seeing
from tokenglass.configs import MIB
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.diagnostics.why import explain
from tokenglass.engine import ContextFull, Engine, Message, Reply, Request, Settings
from tokenglass.engine.errors import OutOfMemory
from tokenglass.engine.native.context import Context
from tokenglass.engine.system import machine
from tokenglass.engine.worker import growth
from tokenglass.engine.worker.generation import generate
from tokenglass.engine.worker.host import Host

OPTIONS = {"threads": 1, "max_tokens": 6, "ignore_eos": True, "seed": 1}
TRAINED = 20480
MARKUP = 19  # tokens around one message


def text(length, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_uppercase + " ", k=length))


def ask(engine, messages, **values):
    return record(engine, Recording(request=Request(messages, engine.settings.changed(values))))


def logprobs(reply):
    return [each.logprob for token in reply.tokens for each in token.top]


def two_turns(engine, first_length, second_length, **values):
    messages = [Message("user", text(first_length))]
    first = ask(engine, messages, **values)
    messages += [Message("assistant", "OK"), Message("user", text(second_length, 1))]
    return first, ask(engine, messages)


@pytest.mark.parametrize("architecture", ["llama", "mamba", "jamba", "gemma4"])
@pytest.mark.parametrize("flash_attn", ["on", "off"])
@pytest.mark.slow
def test_it_grows_in_a_reply_and_for_a_prompt_with_the_logits_of_a_large_context(tiny, architecture, flash_attn):
    model = tiny(architecture, context=TRAINED)
    with Engine(model=model, flash_attn=flash_attn, **OPTIONS) as engine:
        first, second = two_turns(engine, 4090 - MARKUP, 4200, max_tokens=20)
    with Engine(model=model, flash_attn=flash_attn, context=16384, **OPTIONS) as engine:
        fixed = two_turns(engine, 4090 - MARKUP, 4200, max_tokens=20)
    assert [(reply.loaded.context, reply.loaded.context_limit) for reply in (first, second)] == [
        (8192, TRAINED),
        (16384, TRAINED),
    ]
    assert (first.moves, second.moves, second.prompt.dropped) == ([4096], [second.cached_tokens], 0)
    # A moved window holds no earlier tokens, so a rewind goes back to the checkpoint before the reply.
    assert second.cached_tokens == (4088 if architecture == "gemma4" else fixed[1].cached_tokens) > 4000
    assert sum(len(batch.tokens) for batch in first.batches) < 4090 + 20 + 8  # nothing entered twice
    assert all(reading.matches for batch in second.batches for reading in batch.readings)
    assert second.batches[0].readings
    # A sliding window's cells are laid out anew, which changes the order of a sum.
    rounding = 0.02 if architecture == "gemma4" else 0
    for grown, large in zip((first, second), fixed, strict=True):
        assert logprobs(grown) == pytest.approx(logprobs(large), abs=rounding, rel=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
@pytest.mark.slow
def test_a_reply_that_grew_replays_exactly_and_its_runtime_is_not_blamed(tiny, architecture):
    """The window is wide enough to wrap around its ring, so that a move changes the order of its cells."""
    values = {"override_kv": "gemma4.attention.sliding_window=int:1400"} if architecture == "gemma4" else {}
    with Engine(model=tiny(architecture, context=TRAINED), **OPTIONS, **values) as engine:
        messages = [Message("user", text(4090 - MARKUP))]
        first = ask(engine, messages, max_tokens=20)
        going_on = Request([], engine.settings, prompt_ids=first.prompt.ids + first.ids)
        for reply in (first, record(engine, Recording(request=going_on))):
            stored = traces.load(reply.trace)
            again = Reply()
            assert stored.loaded.context == 8192
            assert replay(engine, stored, listener=again.add).identical
            assert logprobs(again) == logprobs(reply)
        grown = traces.load(traces.stored()[-1])
        assert any("probabilities agree" in step for step in explain(engine, grown).steps)


def test_c_fixes_the_size_and_the_trained_length_is_the_limit(tiny):
    with Engine(model=tiny(context=5120), **OPTIONS) as engine:
        with pytest.raises(ContextFull, match=r"holds 4096.*raise the context \(-c\)"):
            engine.chat(text(4500), context=4096)
        with pytest.raises(ContextFull, match=r"holds 5120.*trained on a longer"):
            engine.chat(text(5200))
        reply = engine.chat(text(5100 - MARKUP), max_tokens=-1)
    assert (reply.finish_reason, reply.kv_used, reply.loaded.can_grow) == ("context", 5120, False)


@pytest.mark.parametrize(("original", "start", "limit"), [(4096, 4352, TRAINED), (8192, 4096, 8192)])
def test_long_rope_never_changes_its_factors_under_the_cache(tiny, original, start, limit):
    with Engine(model=tiny(context=TRAINED, long_rope_from=original), **OPTIONS) as engine:
        first, second = two_turns(engine, 3000, 2000)
        engine.settings = engine.settings.changed(context=8192)
        fixed = two_turns(engine, 3000, 2000)
    assert (first.loaded.context, first.loaded.context_limit) == (start, limit)
    assert second.moves and logprobs(second) == logprobs(fixed[1])


def test_the_draft_model_grows_too(tiny):
    model = tiny(context=TRAINED, vocabulary=261)
    with Engine(model=model, temperature=0, **OPTIONS) as engine:
        plain = engine.chat(text(4500))
        drafted = engine.chat(text(4500), model_draft=tiny("mamba", vocabulary=261))
    assert (drafted.ids, drafted.loaded.context) == (plain.ids, 8192)


def test_an_image_in_the_cache_moves_with_it(tiny, tiny_eyes, tmp_path):
    values = tiny_eyes("qwen2vl_merger") | {"override_kv": f"qwen2vl.context_length=int:{TRAINED}"}
    question = [seeing.asking(seeing.noise(tmp_path / "noise.png"))]
    replies = []
    for context in (None, 8192):
        with Engine(**OPTIONS | values, context=context) as engine:
            ask(engine, question)
            replies.append(ask(engine, [*question, Message("assistant", "OK"), Message("user", text(4200))]))
    assert replies[0].moves[0] > replies[0].image_tokens > 0
    assert logprobs(replies[0]) == logprobs(replies[1])


def test_a_long_conversation_resumes_from_disk_without_a_prefill(tiny):
    common = "run", "-m", tiny(context=TRAINED), "-t", 1, "-n", 2, "--json"
    first = cli(*common, "--save", text(5000)).json
    second = cli(*common, "--continue", "And?").json
    assert (first["kv"]["capacity"], first["kv"]["limit"]) == (8192, TRAINED)
    assert second["usage"]["cached_tokens"] > 5000 and second["dropped_messages"] == 0


def test_a_resumed_reply_replays_though_its_cache_was_made_in_a_larger_context(tiny):
    def turn(engine, conversation, *messages):
        return record(engine, Recording(request=Request(list(messages), engine.settings, conversation=conversation)))

    short = Message("user", text(400))
    with Engine(model=tiny(context=TRAINED), **OPTIONS) as engine:
        turn(engine, "long", Message("user", text(4500)))
        turn(engine, "short", short)
        engine.close()
        resumed = turn(engine, "short", short, Message("assistant", "OK"), Message("user", "And?"))
        assert resumed.prompt.loaded > 400 and resumed.loaded.context == 4096
        assert replay(engine, traces.load(resumed.trace)).identical


@pytest.mark.slow
@posix_only("/dev/stdin")
def test_the_lens_and_diff_take_as_long_a_text(tiny):
    common = "-m", tiny(context=TRAINED), "-t", 1, "--json"
    assert len(cli("lens", *common, text(4200)).json["prompt_ids"]) == 4200 + MARKUP
    assert cli("diff", *common, "-f", "/dev/stdin", "--tokens", 4200, stdin=text(4300)).json["tokens"] == 4200


class InProcess:
    """The worker's side, here, so that a test can say how much memory there is."""

    def __init__(self, model):
        self.settings = Settings(model=model, **OPTIONS)
        self.reply = Reply()
        self.host = Host(self._emit)
        self.close = self.host.close

    def _emit(self, event, now=False):
        for each in event() if callable(event) else [event]:
            self.reply.add(each)

    def chat(self, *texts, **values):
        self.reply = Reply()
        messages = [Message("assistant" if index % 2 else "user", each) for index, each in enumerate(texts)]
        generate(self.host, Request(messages, self.settings.changed(values)))
        return self.reply


def test_the_limit_is_what_memory_holds_and_a_sliding_window_costs_less(tiny, monkeypatch):
    monkeypatch.setattr(growth, "free_memory", lambda: 64 * MIB)
    limits = {}
    for architecture in ("llama", "gemma4"):
        with closing(InProcess(tiny(architecture, context=1 << 20))) as engine:
            start = engine.chat("Hello").loaded
            limits[architecture] = start.context_limit
            assert engine.host.open_slot.make_room(start.context_limit)
            (before,) = start.memory
            (after,) = engine.host.open_slot.sequence.memory
            assert 32 * MIB < after.total - before.total + after.cache < 64 * MIB  # with the copy of a move
    assert 4096 < limits["llama"] < limits["gemma4"] < 1 << 20


def test_when_memory_is_gone_old_turns_leave_or_the_prompt_is_refused(tiny, monkeypatch):
    with closing(InProcess(tiny(context=TRAINED))) as engine:
        engine.chat(text(3000))
        monkeypatch.setattr(growth, "free_memory", lambda: 0)
        reply = engine.chat(text(3000), "OK", text(2000))
        assert (reply.prompt.dropped, "no longer memory" in reply.notices[0]) == (2, True)
        with pytest.raises(ContextFull, match="free some memory"):
            engine.chat(text(5000))
        assert engine.reply.loaded.context_limit == 4096


def test_a_failed_allocation_ends_the_reply_and_keeps_the_cache(tiny, monkeypatch):
    allocate = Context._allocate

    def at_most_4096(context, size):
        if size > 4096:
            raise OutOfMemory("no room")
        allocate(context, size)

    monkeypatch.setattr(Context, "_allocate", at_most_4096)
    with closing(InProcess(tiny(context=TRAINED))) as engine:
        reply = engine.chat(text(4090 - MARKUP), max_tokens=20, draft="off")
        assert (reply.finish_reason, len(reply.tokens), reply.kv_used) == ("context", 7, 4096)
        assert "no longer memory" in reply.notices[0]
        again = engine.chat(text(4090 - MARKUP), draft="off")
    assert (again.cached_tokens, again.ids) == (4089, reply.ids[:6])


def test_a_containers_limit_counts_as_the_machines(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert machine.free_memory() == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.free_memory() > 1000
