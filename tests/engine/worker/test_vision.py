import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import cli, seeing
from support.server import scripted, stream
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.diagnostics.why import explain
from tokenglass.engine import ContextFull, Engine, InputError, Message, Request, Text, connect, read_image
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.events import Batch
from tokenglass.engine.models.sources import projectors

HELPER = Path(__file__).parents[2] / "support" / "helper_logits.py"
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
KINDS = [(kind, None) for kind in seeing.FAMILIES] + [("idefics3", "jamba")]


@pytest.fixture
def pictures(tmp_path):
    return [seeing.noise(tmp_path / f"{seed}.png", seed) for seed in range(2)]


def recorded(engine, messages, **values):
    return record(engine, Recording(request=Request(messages, engine.settings.changed(values))))


def first(reply):
    return {each.id: each.logprob for each in reply.tokens[0].top}


@pytest.mark.parametrize(("kind", "architecture"), KINDS)
@pytest.mark.slow
def test_a_chat_with_images_is_computed_checked_cached_and_replayed_rightly(kind, architecture, tiny_eyes, pictures):
    values = tiny_eyes(kind, architecture)
    one, other = map(seeing.asking, pictures)
    with Engine(**values, **GREEDY) as engine:
        twice = Message("user", [Text("Look: "), *one.images * 2])
        reply = recorded(engine, [twice])
        run = [sys.executable, HELPER, values["model"], values["mmproj"], pictures[0], reply.prompt.text]
        logits = np.array(json.loads(subprocess.run(run, capture_output=True, check=True).stdout))
        logprobs = logits - np.log(np.exp(logits).sum())
        assert first(reply) == pytest.approx({token: logprobs[token] for token in first(reply)}, abs=5e-3)
        assert len(reply.prompt.images) == 2 and reply.image_tokens == sum(token < 0 for token in reply.prompt.ids)
        assert reply.kv_used == len(reply.prompt.ids) + 5

        opening = recorded(engine, [one])
        chat = [one, Message("assistant", "Blocks."), other]
        later = recorded(engine, chat)
        assert opening.encode_ms is None and 0 < later.encode_ms < later.image_ms < later.ttft_ms
        assert later.cached_tokens > opening.image_tokens
        edited = recorded(engine, [*chat[:2], Message("user", "And?")])
        swapped = recorded(engine, [other])
        assert first(swapped) != first(opening)
        for each in (later, edited, swapped):
            fresh = recorded(engine, each.request.messages, reuse_context=False, watch="layers")
            assert first(each) == pytest.approx(first(fresh), abs=0.02)
        for each in (reply, later, fresh):
            shown = [batch for batch in each.batches if batch.image]
            assert shown and all(batch.readings[0].matches for batch in shown)
            assert not [finding for finding in each.findings if finding.kind in ("stale_input", "non_finite")]
    with Engine() as engine:  # its history holds an image that its own messages lack
        assert replay(engine, traces.load(swapped.trace)).identical


def test_the_size_tiles_and_positions_are_those_of_the_projector(tiny_eyes, pictures):
    with Engine(**GREEDY) as engine:
        tiled, roped = (
            engine.chat([seeing.asking(pictures[0])], **tiny_eyes(k)) for k in ("idefics3", "qwen2vl_merger")
        )
    assert str(tiled.prompt.images[0]) == "seen at 64×64 · 5 tiles · 80 tokens"
    assert str(roped.prompt.images[0]) == "seen at 64×40 · 1 tile · 40 tokens"
    (batch,) = (batch for batch in roped.batches if batch.image)
    assert batch.image.positions == (batch.start, batch.start + 7)


def test_a_tile_larger_than_the_batch_enters_in_parts_unless_its_rows_see_each_other(tiny_eyes, pictures):
    asked = [seeing.asking(pictures[0])]
    with Engine(**tiny_eyes("qwen2vl_merger"), **GREEDY) as engine:
        whole = engine.chat(asked)
        parts = engine.chat(asked, batch=16, ubatch=12, watch="layers")
        assert first(parts) == pytest.approx(first(whole), abs=0.02)
        assert [(len(b.tokens), b.readings[0].matches) for b in parts.batches if b.image] == [
            (n, True) for n in (12, 4, 12, 4, 8)
        ]
        with pytest.raises(InputError, match=r"in one micro-batch.*-ub 16"):
            engine.chat(asked, **tiny_eyes("gemma3"), ubatch=8)


def test_a_cancel_between_tiles_leaves_a_cache_that_is_right(tiny_eyes, pictures):
    asked = [seeing.asking(pictures[0])]
    with Engine(**tiny_eyes(), **GREEDY) as engine:
        wanted = first(engine.chat(asked))
        engine.reset()
        engine.interval = 0
        for event in engine.stream(asked):
            if isinstance(event, Batch) and event.image:
                engine.cancel()
        assert first(engine.chat(asked)) == pytest.approx(wanted, abs=0.02)


def test_what_cannot_be_shown_is_refused_with_its_cause(tiny, tiny_eyes, pictures, tmp_path):
    asked = [seeing.asking(pictures[0])]
    narrow = seeing.projector(tmp_path / "narrow.gguf", "gemma3", width=32)
    with Engine(**tiny_eyes(), **GREEDY) as engine:
        with pytest.raises(ContextFull, match=r"320 of them for images.*holds 256.*--image-max-tokens"):
            engine.chat([Message("user", asked[0].images * 4)], context=256)
        for values, cause in [
            ({"mmproj": None}, "has no projector"),
            ({"mmproj": tiny()}, "is not a projector"),
            ({"mmproj": str(narrow)}, "mismatch between text model"),
            ({"mmproj": str(tmp_path / "gone.gguf")}, "gone.gguf"),
            ({"model": tiny()}, "lacks the tokens"),
        ]:
            with pytest.raises(InputError, match=cause):
                engine.chat(asked, **values)
        with pytest.raises(InputError, match="cannot take an image of 3000×1"):
            engine.chat([seeing.asking(seeing.noise(tmp_path / "line.png", size=(3000, 1)))])
        for kind in seeing.FAMILIES:
            for size in ((1, 1), (300, 6), (6, 300)):
                assert engine.chat(
                    [seeing.asking(seeing.noise(tmp_path / "thin.png", size=size))], **tiny_eyes(kind)
                ).image_tokens


def test_stale_rows_are_seen_and_why_blames_the_runtime(tiny_eyes, pictures, plant):
    plant("stale=inp_scaled image")
    with Engine(**tiny_eyes("gemma3"), **GREEDY) as engine:
        assert not [f for f in recorded(engine, [Message("user", "Hi")]).findings if f.kind == "stale_input"]
        reply = recorded(engine, [seeing.asking(pictures[0])])
        assert any("16 of 16 rows are not what the projector made" in each.message for each in reply.findings)
        assert explain(engine, reply).verdict == "runtime"


def test_a_saved_image_is_stored_once_and_a_later_run_does_not_encode_it(tiny_eyes, pictures, home, tmp_path):
    model = shutil.copy(tiny_eyes()["model"], tmp_path / "Eye-1B-Q4_K_M.gguf")
    shutil.copy(tiny_eyes()["mmproj"], tmp_path / "mmproj-Eye-1B-f16.gguf")
    common = "-m", model, "-n", 2, "--json"
    opening = cli("run", *common, "--save", "--image", pictures[0], "--image", pictures[0], "Look.").json
    digest = read_image(pictures[0]).digest
    pictures[0].unlink()
    later = cli("run", *common, "--continue", "And?").json
    assert opening["usage"]["image_tokens"] == later["usage"]["image_tokens"] == 160
    assert opening["encode_ms"] and later["encode_ms"] is None
    assert [file.name for file in (home / "traces" / "images").iterdir()] == [digest]
    assert json.loads(Store().load().as_json())[0]["content"][0]["image_url"]["url"].startswith("data:image/png")
    assert digest[:8] in cli("trace", "show", opening["trace"]).stdout
    (home / "traces" / "images" / digest).unlink()
    assert "no longer kept" in cli("trace", "replay").stderr
    with sqlite3.connect(home / "conversations.db") as db:
        assert db.execute("SELECT digest FROM images").fetchall() == [(digest,)]
        Store().delete(opening["conversation"])
        assert not db.execute("SELECT digest FROM images").fetchall() and not any(home.glob("resuming/*/*"))


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "Eye-4B-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "Eye-4B.mmproj-Q8_0.gguf"], "Eye-4B.mmproj-Q8_0.gguf"),
        (["mmproj-Eye-12B-f16.gguf", "Eye-12B-Q8_0.gguf"], None),
        (["mmproj-vendor_Eye.gguf"], "mmproj-vendor_Eye.gguf"),
    ],
)
def test_the_projector_is_the_one_named_for_the_model(names, wanted):
    own = "Eye-4B-UD-Q4_K_XL.gguf"
    assert next(iter(projectors.choose(own, [own, *names])), None) == wanted


def test_a_server_gets_the_image_as_data_in_its_place(tiny_eyes, pictures):
    with scripted(stream("A", " cat")) as server, connect(Engine(url=server.url).settings) as endpoint:
        asked = seeing.asking(pictures[0])
        reply = recorded(endpoint, [asked])
    image, text = server.requests[-1][1]["messages"][0]["content"]
    assert (read_image(image["image_url"]["url"]).digest, text["text"]) == (asked.images[0].digest, "What is it?")
    assert traces.load(reply.trace).request.messages == [asked] and reply.image_tokens is None


@pytest.fixture
def photograph(tmp_path):
    return [seeing.asking(seeing.noise(tmp_path / "photograph.png", size=(1000, 700)))]


def test_a_photograph_that_is_larger_than_the_usual_micro_batch_enters_at_the_defaults(tiny_eyes, photograph):
    with Engine(**tiny_eyes("gemma4uv"), **GREEDY) as engine:
        assert engine.chat("hi").loaded.ubatch == 512
        reply = record(engine, Recording(request=Request(photograph, engine.settings)))
        (batch,) = (batch for batch in reply.batches if batch.image)
        assert (len(batch.tokens), reply.loaded.ubatch, reply.notices) == (1120, 1280, [])
        assert engine.chat([*photograph, Message("assistant", "Noise."), Message("user", "And?")]).cached_tokens > 1120
        assert first(engine.chat(photograph, ubatch=2048)) == pytest.approx(first(reply), abs=0.02)
        assert engine.chat(photograph, batch=2048).loaded.ubatch == 1280
        with pytest.raises(InputError, match="use -ub 1120 -b 1120"):
            engine.chat(photograph, batch=1024)
    with Engine() as engine:
        assert replay(engine, traces.load(reply.trace), {}).first_difference is None


def test_a_projector_with_small_or_causal_tiles_leaves_the_cache_as_it_is(tiny_eyes, photograph):
    with Engine(**tiny_eyes("gemma3"), **GREEDY) as engine:
        earlier = [Message("user", "x" * 100)]
        engine.chat(earlier)
        reply = engine.chat([*earlier, Message("assistant", "Yes."), *photograph])
    assert (reply.loaded.ubatch, reply.cached_tokens > 100) == (512, True)
