import json
import stat
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import damage, posix_only
from tokenglass.configs import paths
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import bug_report, codec
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.engine import Engine, InputError, Message, Request, Settings
from tokenglass.engine.events import Done, Loaded, Prompt, Token
from tokenglass.engine.text.parser import Reasoning, Text


def ask(engine, *texts, **values):
    messages = [Message("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return record(engine, Recording(request=Request(messages, engine.settings.changed(values))))


def kinds(recording):
    return {finding.kind for finding in recording.findings}


def small(path, **values):
    return Engine(model=str(path), threads=1, max_tokens=4, ignore_eos=True, seed=1, **values)


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    """The bytes of a trace."""
    with pytest.MonkeyPatch.context() as patch, small(tiny()) as engine:
        patch.setenv("TOKENGLASS_HOME", str(tmp_path_factory.mktemp("whole")))
        return ask(engine, "hi").trace.read_bytes()


def test_a_trace_gives_back_the_reply_and_shows_a_character_assembling(engine):
    live = ask(engine, "埼埼埼埼埼埼埼", raw=True, temperature=0, max_tokens=6)
    loaded = traces.load(live.trace)
    assert (loaded.report(), loaded.tokens, loaded.batches) == (live.report(), live.tokens, live.batches)
    assert (loaded.request, loaded.prompt, loaded.loaded) == (live.request, live.prompt, live.loaded)
    steps = [(token.raw, token.pending, token.text) for token in loaded.tokens[:3]]
    assert steps == [("e5", "e5", ""), ("9f", "e59f", ""), ("bc", "", "埼")]
    assert (
        [reading.matches for batch in loaded.batches for reading in batch.readings] == [True] * len(live.batches) != []
    )
    assert live.findings == []


def test_a_reply_cut_inside_a_character_says_so_and_is_no_fault(engine):
    reply = ask(engine, "埼埼埼埼埼埼埼", raw=True, temperature=0, max_tokens=4)
    assert (reply.text, reply.faults) == ("埼\ufffd", [])
    assert "ended (length)" in reply.findings[0].cause


@posix_only("POSIX permissions")
def test_traces_are_private_bounded_and_optional(tiny):
    with small(tiny()) as engine:
        first = ask(engine, "hi").trace
        assert (stat.S_IMODE(first.stat().st_mode), stat.S_IMODE(first.parent.stat().st_mode)) == (0o600, 0o700)
        assert ask(engine, "hi", trace=False).trace is None
        assert traces.stored() == [first]
        mine = first.with_name("notes.jsonl")
        mine.write_text("kept")
        newest = [ask(engine, "hi", trace_limit_mb=0.02).trace for _ in range(6)][-1]
        assert sum(path.stat().st_size for path in traces.stored()) <= 20_000
        assert (first.exists(), traces.find(None), mine.exists()) == (False, newest, True)
        long = ask(engine, "hi", trace_limit_mb=0.02, max_tokens=100)
    assert (len(long.tokens), long.trace.stat().st_size <= 20_000) == (100, True)
    assert "--trace-limit-mb" in long.notices[0]


def test_a_trace_that_cannot_be_written_costs_only_the_trace(tiny):
    paths.traces_dir().write_text("a file is in the way")
    with small(tiny()) as engine:
        reply = ask(engine, "hi")
    assert (len(reply.tokens), reply.trace) == (4, None)
    assert "was not written" in reply.notices[0]


def test_a_new_field_on_an_event_is_neither_written_nor_read(whole, tmp_path):
    token = Token(1, "a", "61", "a", 1.0)
    token.added = "later"
    assert "added" not in codec.line(token) and codec.event(codec.line(token) | {"added": 1}) == token
    written = {line["type"]: line for line in map(json.loads, whole.splitlines())}
    assert set(written["trace"]) == {
        *["type", "version", "created", "messages", "settings", "origins", "prefix", "prefix_ids", "prompt_ids"],
        *["conversation", "unchecked"],
    }


def test_parts_that_the_text_does_not_show_survive_a_trace(tiny):
    chat = [Message("user", [Text("a"), Text("b")]), Message("assistant", [Reasoning("</think>"), Text("c")])]
    with small(tiny()) as engine:
        trace = record(engine, Recording(request=Request([*chat, Message("user", "d")], engine.settings))).trace
    assert [message.parts for message in traces.load(trace).request.messages[:2]] == [m.parts for m in chat]


def test_a_killed_trace_reads_to_its_last_whole_line(whole, tmp_path):
    inside_last_token = whole.rindex(b'{"type":"token"') + 40
    path = tmp_path / "cut.jsonl"
    path.write_bytes(whole[:inside_last_token])
    recording = traces.load(path)
    assert (len(recording.tokens), recording.finish_reason) == (3, None)
    assert "ends before" in recording.error


def test_a_trace_saved_by_an_editor_reads_the_same(whole, tmp_path):
    clean = tmp_path / "a.jsonl"
    clean.write_bytes(whole)
    saved = tmp_path / "b.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n").rstrip())
    assert traces.load(saved).tokens == traces.load(clean).tokens
    assert traces.load(saved).finish_reason == "length"


def test_a_newer_or_foreign_file_is_named(whole, tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_bytes(whole.replace(b'"version":1', b'"version":3'))
    with pytest.raises(InputError, match="version 3"):
        traces.load(path)
    path.write_text("hello\n")
    with pytest.raises(InputError, match="not a Tokenglass trace"):
        traces.load(path)


@settings(max_examples=150)
@given(data=st.data())
def test_any_damage_is_an_input_error_or_a_trace_that_can_be_shown(whole, tmp_path, data):
    lines = [json.loads(line) for line in whole.splitlines()]
    line = data.draw(st.sampled_from(lines))
    line[data.draw(st.sampled_from(sorted(line)))] = data.draw(st.none() | st.integers() | st.text() | st.just([[]]))
    path = tmp_path / "t.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with suppress(InputError):
        assert bug_report.whole(traces.load(path)).startswith("# Tokenglass report")


def test_a_report_can_leave_the_conversation_out(engine):
    reply = ask(engine, "Say zanzibar ``` <b>", system="quokka", stop=["wombat"], temperature=0, max_tokens=8)
    full = bug_report.whole(reply)
    private = bug_report.without_text(reply)
    assert "````text\n<|im_start|>system\nquokka" in full
    secrets = [
        "zanzibar",
        "quokka",
        "wombat",
        reply.text,
        reply.batches[1].readings[0].fingerprint,
        reply.loaded.source,
    ]
    assert [secret for secret in secrets if secret in private] == []
    assert "Embedding path" in private


def test_replay_rebuilds_the_cache_and_finds_the_first_difference(engine):
    first = ask(engine, "Name a river.", max_tokens=6)
    second = traces.load(ask(engine, "Name a river.", first.text, "Another?", temperature=1.5, max_tokens=8).trace)
    assert second.cached_tokens > 0
    assert replay(engine, second).identical
    second.tokens[1].id += 1
    assert replay(engine, second).first_difference == 1


@pytest.mark.parametrize(
    ("architecture", "watch", "sources"),
    [
        ("llama", "auto", ["layer_input"]),
        ("llama", "layers", ["embd"]),
        ("llama", "off", []),
        ("gemma4", "auto", ["inp_scaled", "inp_per_layer_selected"]),
        ("mamba", "embeddings", ["embd"]),
    ],
)
def test_a_healthy_embedding_path_is_read_and_quiet(tiny, architecture, watch, sources):
    with small(tiny(architecture), watch=watch, ubatch=16, checkpoints=0) as engine:
        ask(engine, "first")
        engine.reset()
        reply = ask(engine, "x" * 30)
    assert [len(batch.tokens) for batch in reply.batches] == [16, 16, 16, 1, 1, 1, 1]
    for batch in reply.batches:
        assert [(r.source, r.shape[0], r.matches) for r in batch.readings] == [
            (s, len(batch.tokens), True) for s in sources
        ]
    assert len(reply.batches[-1].layer_norms) == (4 if watch == "layers" else 0)
    assert not kinds(reply) & {"stale_input", "non_finite"}


@pytest.mark.parametrize(("architecture", "node"), [("llama", "embd"), ("gemma4", "inp_per_layer_selected")])
def test_input_left_from_the_last_request_is_flagged(tiny, plant, architecture, node):
    plant(f"stale={node}")
    with small(tiny(architecture), checkpoints=0) as engine:
        assert "stale_input" not in kinds(ask(engine, "first"))
        engine.reset()
        second = ask(engine, "x" * 90)
    finding = next(finding for finding in second.findings if finding.kind == "stale_input")
    assert "of 109 rows are not the submitted tokens' own" in finding.message
    assert "stale_input" in kinds(traces.load(second.trace))


def test_an_input_of_the_wrong_length_is_flagged(tiny):
    """No graph can be made to change a tensor's shape, so the reading is cut short on its way to the check."""
    from tokenglass.engine.worker.host import Host

    host = Host(lambda event, now=False: None)
    sequence = host.slot(Settings(model=tiny("gemma4"), threads=1)).sequence
    readers = sequence._context.graph_reader.listeners[b"inp_per_layer_selected"]
    readers[0] = lambda name, rows, read=readers[0]: read(name, rows[:1])
    (batch,) = sequence.submit([65] * 109, 1, "prefill")()
    host.close()
    assert [reading.fault for reading in batch.readings] == [None, "it has length 1 for 109 submitted tokens"]


def test_a_nan_in_the_weights_is_flagged(tiny, tmp_path):
    path = damage.copy(tiny(), tmp_path)
    damage.tensor(path, "output.weight").view("f4")[7, 0] = float("nan")
    with small(path) as engine:
        reply = ask(engine, "hi")
    assert ("non_finite" in kinds(reply), len(reply.tokens)) == (True, 4)


def test_a_layer_that_is_not_finite_is_named(tiny, plant):
    plant("layer=2 nan")
    with small(tiny(), watch="layers") as engine:
        reply = ask(engine, "hi")
    assert (reply.tokens, reply.findings[0].kind) == ([], "non_finite")
    assert "Layer 2" in reply.findings[0].message


@pytest.mark.parametrize(
    ("values", "finish"), [({}, "loop"), ({"ignore_eos": True}, "length"), ({"stop_loops": False}, "length")]
)
@pytest.mark.slow
def test_a_runaway_loop_is_stopped_unless_that_is_turned_off(engine, values, finish):
    reply = ask(
        engine,
        "the government announced international cooperation, " * 4,
        raw=True,
        temperature=0,
        max_tokens=330,
        **values,
    )
    assert (reply.finish_reason, kinds(reply)) == (finish, {"repetition"})


def test_reasoning_between_control_tokens_is_no_leak():
    def scan(text):
        recording = Recording(request=Request([], Settings()))
        loaded = Loaded("m", "m", special_tokens=["<|channel|>", "<|message|>", "<|end|>", "<|start|>"])
        for event in (loaded, Prompt(1, 1), Token(1, "", "", text, 1), Done("stop", 2)):
            recording.add(event)
        return kinds(recording)

    healthy = "<|channel|>analysis<|message|>Think.<|end|><|start|>assistant<|channel|>final<|message|>Paris."
    assert scan(healthy) == set()
    assert scan(healthy + "<|end|><|start|>user") == {"special_token_leak"}


@pytest.mark.parametrize("architecture", ["mamba", "jamba"])
def test_any_architecture_is_watched_for_the_prefill_and_the_first_step(tiny, plant, architecture):
    with small(tiny(architecture)) as engine:
        for _ in range(2):
            engine.reset()
            reply = ask(engine, "x" * 30)
            read = [(batch.phase, [each.matches for each in batch.readings]) for batch in reply.batches]
            assert read == [("prefill", [True])] * 2 + [("decode", [True]), ("decode", []), ("decode", [])]
        assert (reply.loaded.watch, reply.loaded.watch_ends) == ("embeddings", True)
    plant("stale=embd")
    with small(tiny(architecture)) as engine:
        ask(engine, "first")
        engine.reset()
        assert "stale_input" in kinds(ask(engine, "x" * 30))
