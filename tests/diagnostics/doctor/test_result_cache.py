"""Results on a file are remembered, and never outlive anything that they depend on."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from support import damage, posix_only
from support import tiny as generated
from tokenglass.configs import paths
from tokenglass.diagnostics.doctor import result_cache
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Engine, Message
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources.original import fetch
from tokenglass.engine.models.sources.stores import STARTER

pytestmark = posix_only("files whose times show every write")

PRIVATE = "my-private-words"


@pytest.fixture(scope="module")
def worker():
    with Engine(threads=1) as engine:
        yield engine


@pytest.fixture
def ask(worker, tiny):
    """Gives the result of one check, as `why` asks for it."""

    def run(name, *, quick=True, options=None, **values):
        settings = worker.settings.changed({"model": tiny(), **values})
        *_, result = examine(worker, settings, [name], quick, **{"remembered": True, **(options or {})})
        return result

    return run


def entries():
    return sorted(paths.checks_dir().glob("*/*"))


def test_a_second_examination_gets_the_same_result_without_the_work(ask):
    first = ask("quality.prose")
    second = ask("quality.prose", system="Be brief.", temperature=5, context=512, flash_attn="on")
    assert (first.remembered, second.remembered) == (False, True)
    assert replace(second, remembered=False, seconds=first.seconds) == first


def test_the_doctor_runs_afresh_and_stores(ask):
    afresh = {"remembered": False}
    assert not ask("weights.finite", options=afresh).remembered
    assert ask("weights.finite").remembered
    assert not ask("weights.finite", options=afresh).remembered


@pytest.mark.parametrize("in_place", [False, True])
def test_damage_that_the_fingerprint_misses(ask, tiny, tmp_path, in_place):
    sound = damage.copy(tiny(), tmp_path)
    assert ask("weights.finite", model=str(sound)).status == "pass"
    fingerprint = read_header(sound).fingerprint
    times = sound.stat()

    (tmp_path / "other").mkdir()
    damaged = sound if in_place else damage.copy(sound, tmp_path / "other")
    damage.tensor(damaged, "token_embd.weight").view("f")[40, 3] = np.nan
    os.utime(damaged, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert read_header(damaged).fingerprint == fingerprint
    assert ask("weights.finite", model=str(damaged)).status == "fail"


@pytest.mark.parametrize(
    "change",
    [
        {"quick": False},
        {"override_kv": ["tokenizer.ggml.add_bos_token=bool:true"]},
        {"rope_freq_base": 500},
        {"thinking": "off"},
        {"chat_template_kwargs": {"verbose": True}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_that_can_change_a_result(ask, change):
    ask("quality.finite")
    assert not ask("quality.finite", **change).remembered
    assert ask("quality.finite", **change).remembered


def test_an_adapter_or_a_template_that_is_rewritten(ask, tmp_path):
    adapter = tmp_path / "adapter.gguf"
    template = tmp_path / "template.jinja"
    files = {"lora": str(generated.adapter(adapter)), "template": str(template)}
    template.write_text(generated.CHATML)
    assert ask("template.renders", **files).status == "pass"
    assert ask("template.renders", **files).remembered

    generated.adapter(adapter, strength=0.1)
    assert not ask("template.renders", **files).remembered
    template.write_text("{{ messages[-1].content }}")
    assert ask("template.renders", **files).status == "fail"


def test_a_projector_that_is_rewritten(ask, tiny_eyes, tmp_path):
    projector = damage.copy(tiny_eyes()["mmproj"], tmp_path)
    values = tiny_eyes() | {"mmproj": str(projector)}
    assert ask("vision.finite", **values).status == "pass"
    assert ask("vision.finite", **values).remembered
    damage.tensor(projector, "v.post_ln.weight").view("f")[:] = np.nan
    assert ask("vision.finite", **values).status == "fail"


@pytest.mark.parametrize(
    "patch",
    [
        "import llama_cpp; llama_cpp.__version__ = '9'",
        "import importlib.metadata as m; v = m.version; m.version = lambda p: '9' if p == 'tokenglass' else v(p)",
    ],
    ids=["llama.cpp", "Tokenglass"],
)
def test_another_build(ask, tiny, tmp_path, monkeypatch, patch):
    def is_remembered_by_a_new_worker():
        with Engine(model=tiny(), threads=1) as engine:
            [result] = examine(engine, engine.settings, ["weights.finite"], True, remembered=True)
        return result.remembered

    ask("weights.finite")
    assert is_remembered_by_a_new_worker()
    (tmp_path / "sitecustomize.py").write_text(patch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert not is_remembered_by_a_new_worker()


def test_a_crash_is_not_kept_and_drops_the_earlier_result(ask, tiny, plant):
    ask("quality.finite")
    plant("layer=0 abort")
    with Engine(model=tiny(), threads=1) as engine:
        [crashed] = examine(engine, engine.settings, ["quality.finite"], True)
    assert "error" in crashed.evidence
    assert not ask("quality.finite").remembered


def test_what_is_no_verdict_on_the_file_is_not_kept(ask):
    for name in ("sampler.settings", "weights.checksum"):  # one judges the build, and the other skips
        ask(name)
        assert not ask(name).remembered


def test_no_text_of_the_user_is_stored(ask, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ name }}" + generated.CHATML)
    result = ask("template.renders", template=str(template), system=PRIVATE, chat_template_kwargs={"name": PRIVATE})
    assert PRIVATE in result.evidence["prompt"]
    assert entries()
    assert not any(PRIVATE.encode() in entry.read_bytes() for entry in entries())


@pytest.mark.slow
def test_the_original_and_the_users_messages(ask, starter, tmp_path):
    for file in fetch(STARTER, silent).iterdir():
        (tmp_path / file.name).symlink_to(file)
    plain = {"original": str(tmp_path)}
    with_messages = plain | {"messages": [Message("user", PRIVATE)]}

    def is_remembered(options):
        return ask("original.template", model=str(starter), options=options).remembered

    assert [is_remembered(options) for options in (with_messages, plain, with_messages, plain)] == [False] * 3 + [True]
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    (tmp_path / "chat_template.jinja").write_text(generated.CHATML)
    assert not is_remembered(plain)


def test_a_damaged_store_costs_only_the_work(ask):
    expected = ask("weights.finite").status
    for entry in entries():
        entry.write_bytes(entry.read_bytes().replace(b'"pass"', b'"fail"'))
    result = ask("weights.finite")
    assert (result.status, result.remembered) == (expected, False)
    assert ask("weights.finite").remembered


def test_a_store_that_cannot_be_written(ask):
    paths.checks_dir().write_text("a file is in the folder's place")
    results = [ask("weights.finite"), ask("weights.finite")]
    assert [(result.status, result.remembered) for result in results] == [("pass", False)] * 2


def test_the_store_stays_bounded():
    cache = result_cache.ResultCache()
    result = Result("pass", "Fine.", {"filler": json.dumps(list(range(10_000)))})
    for number in range(30):
        cache.put(str(number), result)
    assert sum(entry.stat().st_size for entry in entries()) <= 500_000
    assert cache.get("29").evidence == result.evidence
