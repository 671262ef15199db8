import pytest

from support import cli
from tokenglass.configs import paths
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.system.disk_cache import DiskCache

FIRST = [Message("user", PROSE[:400])]
SECOND = [*FIRST, Message("assistant", "Yes."), Message("user", "And?")]


def ask(engine, messages, conversation="c", **values):
    settings = engine.settings.changed(values, threads=1, temperature=0, max_tokens=6, ignore_eos=True)
    return record(engine, Recording(request=Request(messages, settings, conversation=conversation)))


def reopened(engine, **values):
    """The second turn, after another conversation has taken the context."""
    ask(engine, [Message("user", "Other.")], "other", **values)
    return ask(engine, SECOND, **values)


def kept():
    return list(paths.resuming_dir().glob("*/*"))


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "jamba", "mamba"])
def test_a_new_process_goes_on_from_disk_as_the_old_one_would(tiny, architecture):
    with Engine(model=tiny(architecture)) as old:
        ask(old, FIRST)
        wanted = ask(old, SECOND, None)
    with Engine(model=tiny(architecture)) as new:
        reply = ask(new, SECOND)
        assert reply.cached_tokens == reply.prompt.loaded > 400 and reply.ids == wanted.ids
        assert [t.logprob for t in reply.tokens] == pytest.approx([t.logprob for t in wanted.tokens], abs=0.02)
        assert replay(new, traces.load(reply.trace), {}).first_difference is None


def test_a_damaged_or_foreign_file_costs_a_prefill_and_nothing_else(tiny):
    with Engine(model=tiny()) as engine:
        ask(engine, FIRST)
        wanted = reopened(engine)
        (file,) = kept()
        whole = file.read_bytes()
        flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
        for data in (flipped, whole[: len(whole) // 2], b""):
            file.write_bytes(data)
            reply = reopened(engine)
            assert reply.cached_tokens < 10 and (reply.ids, reply.findings) == (wanted.ids, wanted.findings)
        assert reopened(engine).cached_tokens > 400
        for other in ({"cache_type_k": "q8_0"}, {"rope_freq_base": 7777.0}, {"model": tiny(add_bos=True)}):
            assert reopened(engine, **other).cached_tokens < 10


def test_the_oldest_files_make_room_and_one_over_the_limit_is_not_kept():
    for name in "abc":
        DiskCache(name, 0.25).put("key", bytes(100_000))
    DiskCache("d", 0.25).put("key", bytes(300_000))
    assert [DiskCache(name, 0.25).get("key") is not None for name in "abcd"] == [False, True, True, False]


@pytest.mark.parametrize("faulty", [False, True])
def test_why_rules_the_saved_cache_in_or_out(tiny, plant, sound_file, faulty):
    plant("checkpoint" if faulty else "")
    with Engine(model=tiny()) as engine:
        ask(engine, FIRST)
        found = explain(engine, traces.load(reopened(engine).trace))
    assert (found.setting == "resume_limit_mb", found.verdict == "runtime") == (faulty, faulty)
    assert any("rules out" in step and "from disk" in step for step in found.steps) != faulty


def test_deleting_a_conversation_deletes_its_cache(tiny):
    common = "run", "-m", tiny(), "-t", 1, "-n", 2, "--json"
    saved = cli(*common, "--save", PROSE[:400]).json
    assert cli(*common, "--continue", "And?").json["usage"]["cached_tokens"] > 400 and kept()
    assert cli("conversations", "delete", saved["conversation"]).returncode == 0 and not kept()
