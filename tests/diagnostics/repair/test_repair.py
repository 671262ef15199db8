"""`fix` on tiny models. tests/zoo has every planted fault of the starter."""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from support import cli, damage, full_disk, posix_only
from support import tiny as generated
from support.checkpoint import Checkpoint
from support.faults import FAULTS, PRE, TEMPLATE, TOKEN, exchange, key, swapped, tensors, token_type
from support.mending import differences, metadata
from support.mending import tensors as tensors_of
from support.server import llama_server
from tokenglass.configs import shell
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.repair.offer import offer_for_model
from tokenglass.diagnostics.repair.repair import repair
from tokenglass.engine import Engine, InputError, Interrupted, Settings
from tokenglass.engine.models.checkpoint import Source
from tokenglass.engine.models.convert import writer
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources.stores import EMBEDDER, STARTER

CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|b|>{% endfor %}assistant: "
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.fixture(scope="module")
def worker():
    with Engine(threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint, and its sound conversion."""
    checkpoint = Checkpoint(tmp_path_factory.mktemp("original"))
    checkpoint.config |= {"rope_theta": 50000, "rms_norm_eps": 1e-5, "max_position_embeddings": 512}
    checkpoint.config["rope_scaling"] = LLAMA3 | {"original_max_position_embeddings": 64}
    checkpoint.tokenizer["decoder"] = checkpoint.tokenizer["pre_tokenizer"]
    folder = Path(checkpoint.save())
    config = {"chat_template": CHAT, "bos_token": "<|a|>", "eos_token": "<|b|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    file = tmp_path_factory.mktemp("sound") / "sound.gguf"
    writer.convert(Source(folder), "Q8_0", file, silent)
    return SimpleNamespace(original=str(folder), file=file)


@pytest.fixture
def fix(worker, tmp_path):
    """Mends a file into fixed.gguf, and gives the names of what changed."""

    def run(file, original=None, output="fixed.gguf", **flags):
        changes = repair(worker, str(file), tmp_path / output, Settings().changed(flags), original).changes
        return {change.name for change in changes}

    return run


def transposed(source, target):
    name = "blk.0.attn_k.weight"
    return damage.rewrite(source, target, without=[name], extra={name: np.ones((64, 32), np.float32)})


BY_ORIGINAL = {
    "the RoPE base": key("llama.rope.freq_base", 10.0).plant,
    "a lost size": key("llama.attention.head_count_kv", None).plant,
    "a lost constant": key("llama.attention.layer_norm_rms_epsilon", None).plant,
    "too many layers": key("llama.block_count", 3).plant,
    "a count as a float": key("llama.context_length", 512.0).plant,
    "two tokens exchanged": key(TOKEN + "tokens", swapped(70, 71)).plant,
    "a token twice": key(TOKEN + "tokens", lambda pieces: ["he", *pieces[1:]]).plant,
    "tokens cut short": key(TOKEN + "tokens", lambda pieces: pieces[:258]).plant,
    "no merges": key(TOKEN + "merges", None).plant,
    "the wrong kind of tokenizer": key(TOKEN + "model", "llama").plant,
    "a marker as text": token_type(258, generated.NORMAL_TOKEN).plant,
    "a letter as a marker": token_type(70, generated.CONTROL_TOKEN).plant,
    "the start token": key(TOKEN + "bos_token_id", 259).plant,
    "an end after every text": key(TOKEN + "add_eos_token", True).plant,
    "an end token outside the vocabulary": key(TOKEN + "eos_token_id", 9999).plant,
    "a template that does not parse": key(TEMPLATE, "{% for %}").plant,
    "no template": key(TEMPLATE, None).plant,
    "two tensors exchanged": tensors(exchange, "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight").plant,
    "NaN in a norm": tensors(lambda rows: rows.fill(255), "blk.1.attn_norm.weight").plant,
    "zeroed F16 rows": tensors(lambda rows: rows[3:5].fill(0), "blk.1.ffn_down.weight").plant,
    "a zeroed query": tensors(lambda rows: rows.fill(0), "blk.1.attn_q.weight").plant,
    "a lost tensor": lambda source, target: damage.rewrite(source, target, without=["blk.1.attn_v.weight"]),
    "lost RoPE factors": lambda source, target: damage.rewrite(source, target, without=["rope_freqs.weight"]),
    "a stray bias": lambda source, target: damage.rewrite(
        source, target, extra={"blk.0.attn_q.bias": np.ones(64, "f")}
    ),
}


@pytest.mark.parametrize("fault", BY_ORIGINAL)
def test_the_original_gives_back_the_sound_file(fault, model, fix, tmp_path):
    faulty = BY_ORIGINAL[fault](model.file, tmp_path / "faulty.gguf")
    before = faulty.read_bytes()
    changed = fix(faulty, model.original)
    assert metadata(tmp_path / "fixed.gguf") == metadata(model.file)
    assert tensors_of(tmp_path / "fixed.gguf") == tensors_of(model.file)
    planted = differences(metadata(faulty), metadata(model.file)) | differences(
        tensors_of(faulty), tensors_of(model.file)
    )
    assert changed == (planted or {"llama.context_length"})
    assert faulty.read_bytes() == before


@pytest.mark.parametrize("name", [None, "from-the-future"])
def test_a_missing_or_unknown_pre_tokenizer_is_found_by_trial(name, model, fix, worker, tmp_path):
    assert fix(key(PRE, name).plant(model.file, tmp_path / "faulty.gguf"), model.original) == {PRE}
    settings = Settings(model=str(tmp_path / "fixed.gguf"))
    results = examine(worker, settings, ["original.tokenizer", "tokenizer.pre"], original=model.original)
    assert [result.status for result in results] == ["pass", "pass"]


def test_a_misshapen_tensor_takes_its_sources_shape_and_keeps_its_type(model, fix, tmp_path):
    assert fix(transposed(model.file, tmp_path / "faulty.gguf"), model.original) == {"blk.0.attn_k.weight"}
    mended = damage.find_tensor(tmp_path / "fixed.gguf", "blk.0.attn_k.weight")
    assert (mended.shape, mended.type) == ((64, 32), "F32")


def test_a_sound_tensor_stays_as_it_is_even_if_the_quantiser_would_write_another(model, fix, tmp_path):
    faulty = BY_ORIGINAL["a zeroed query"](model.file, tmp_path / "faulty.gguf")
    damage.tensor(faulty, "blk.0.attn_q.weight")[0, 5] ^= 1  # as an importance matrix may round
    fix(faulty, model.original)
    assert differences(tensors_of(faulty), tensors_of(tmp_path / "fixed.gguf")) == {"blk.1.attn_q.weight"}


@pytest.mark.parametrize("with_original", [True, False])
def test_a_sound_file_gets_no_copy(with_original, model, fix, tmp_path):
    assert fix(model.file, model.original if with_original else None) == set()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "fault",
    [
        key("llama.block_count", 1),
        key("llama.embedding_length", 32),
        key("llama.feed_forward_length", None),
        key("llama.attention.head_count_kv", 4),
        key("llama.rope.dimension_count", 8),
        key(TOKEN + "eos_token_id", 70),
        token_type(258, generated.NORMAL_TOKEN),
    ],
    ids=lambda fault: fault.named,
)
def test_what_the_file_alone_proves_is_mended_and_offered(fault, model, fix, worker, tmp_path):
    faulty = fault.plant(model.file, tmp_path / "faulty.gguf")
    assert fix(faulty) == {fault.named}
    assert metadata(tmp_path / "fixed.gguf") == metadata(model.file)
    settings = Settings(model=str(faulty), threads=1)
    results = list(examine(worker, settings, ["file", "tokenizer.specials", "template.markers"]))
    assert offer_for_model(worker, settings, results, None).command == f"tokenglass fix {faulty} -o ./faulty-fixed.gguf"


def test_the_token_that_closes_a_reply_is_made_to_end_it(model, fix, tmp_path):
    keys = {TOKEN + "eos_token_id": 259, TOKEN + "eot_token_id": None}
    assert fix(damage.rewrite(model.file, tmp_path / "faulty.gguf", keys)) == {TOKEN + "eot_token_id"}
    assert metadata(tmp_path / "fixed.gguf")[TOKEN + "eot_token_id"] == 258


@pytest.mark.parametrize("fault", [key("llama.block_count", 3), key("llama.attention.head_count", 8), key(PRE, None)])
def test_what_it_does_not_prove_is_not_guessed(fault, model, fix, tmp_path):
    assert fix(fault.plant(model.file, tmp_path / "faulty.gguf")) == set()


def test_one_stray_tensor_or_two_counts_that_agree_prove_nothing(tiny, model, fix, tmp_path):
    stray = damage.rewrite(model.file, tmp_path / "stray.gguf", extra={"blk.2.attn_norm.weight": np.ones(64, "f")})
    assert fix(stray) == fix(stray, model.original) == set()
    keys = {"llama.attention.head_count": 1, "llama.rope.dimension_count": 32}
    assert fix(damage.rewrite(tiny(), tmp_path / "heads.gguf", keys)) == set()


def test_an_embedders_pooling_is_the_originals(minilm, fix, tmp_path):
    faulty = damage.rewrite(minilm, tmp_path / "faulty.gguf", {"bert.pooling_type": 2})
    assert fix(faulty, EMBEDDER) == {"bert.pooling_type"}
    assert metadata(tmp_path / "fixed.gguf") == metadata(minilm)


def test_a_new_key_gets_the_type_that_llama_cpp_reads(model, fix, tmp_path):
    fix(model.file, override_kv="llama.rope.scaling.factor=int:4")
    assert repr(metadata(tmp_path / "fixed.gguf")["llama.rope.scaling.factor"]) == "4.0"


def test_what_the_user_gives_wins_over_the_original(model, fix, tmp_path):
    (tmp_path / "own.jinja").write_text(CHAT.replace(": ", ":\n"))
    overrides = ["llama.rope.freq_base=int:7", "general.name=str:mine"]
    changed = fix(model.file, model.original, override_kv=overrides, template=str(tmp_path / "own.jinja"))
    fixed = metadata(tmp_path / "fixed.gguf")
    assert changed == differences(fixed, metadata(model.file)) == {"llama.rope.freq_base", "general.name", TEMPLATE}
    assert (repr(fixed["llama.rope.freq_base"]), fixed[TEMPLATE]) == ("7.0", CHAT.replace(": ", ":\n"))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("llama.block_count=float:2.5", "takes an int"),
        ("llama.block_count=int:-1", "takes an int"),
        ("general.name=int:3", "takes str"),
        ("tokenizer.ggml.tokens=str:a", "is a list"),
        ("general.alignment=int:64", "layout"),
    ],
)
def test_an_override_that_would_break_the_file_is_refused(override, cause, model, fix, tmp_path):
    with pytest.raises(InputError, match=cause):
        fix(model.file, override_kv=override)
    assert list(tmp_path.iterdir()) == []


def test_all_that_is_not_changed_keeps_its_bytes(fix, tmp_path):
    """gguf's own reader gives each value's type and raw parts."""
    file = tmp_path / "odd.gguf"
    odd = gguf.GGUFWriter(file, "odd")
    odd.add_custom_alignment(256)
    odd.add_key_value("not.utf8", b"\xff\xfe", gguf.GGUFValueType.STRING)
    odd.add_uint64("wide", 7)
    odd.add_int8("narrow", 3)
    odd.add_tensor("first", np.arange(3, dtype=np.float32))
    odd.add_tensor("second", np.arange(5, dtype=np.float16))
    generated.finish(odd)

    def contents(path):
        reader = gguf.GGUFReader(path)
        fields = {name: (field.types, [bytes(part) for part in field.parts]) for name, field in reader.fields.items()}
        return fields | {tensor.name: bytes(tensor.data) for tensor in reader.tensors}

    fix(file, override_kv="wide=int:8")
    assert differences(contents(file), contents(tmp_path / "fixed.gguf")) == {"wide"}
    assert contents(tmp_path / "fixed.gguf")["wide"][0] == [gguf.GGUFValueType.UINT64]


@pytest.mark.parametrize("output", ["fixed.gguf", "fixed-00001-of-00003.gguf"])
def test_a_split_file_is_joined_or_stays_split(output, model, fix, tmp_path):
    if not shutil.which("llama-gguf-split"):
        pytest.skip("llama-gguf-split is not on PATH")
    faulty = damage.rewrite(model.file, tmp_path / "whole.gguf", {TEMPLATE: None}, without=["blk.0.attn_v.weight"])
    split = ["llama-gguf-split", "--split-max-tensors", "8", faulty, tmp_path / "part"]
    subprocess.run(split, check=True, capture_output=True)
    assert fix(tmp_path / "part-00002-of-00003.gguf", model.original, output) == {TEMPLATE, "blk.0.attn_v.weight"}
    assert len(read_header(tmp_path / output).parts) == (1 if output == "fixed.gguf" else 3)
    assert tensors_of(tmp_path / output) == tensors_of(model.file)
    with llama_server(tmp_path / output, threads=1) as url:
        assert url


@posix_only("symbolic links")
def test_nothing_is_overwritten(model, fix, tmp_path):
    (tmp_path / "fixed.gguf").symlink_to("nowhere")
    for output in ("fixed.gguf", model.file):
        with pytest.raises(InputError, match="overwrites nothing"):
            fix(model.file, output=output, override_kv="general.name=str:x")


def test_a_lack_of_space_is_found_first(model, fix, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"the copy needs .* has 1000 B free"):
        fix(model.file, "an original that would be refused")


def test_a_failed_or_cancelled_write_leaves_nothing(model, worker, tmp_path):
    arguments = "fix", model.file, "-o", tmp_path / "fixed.gguf", "--override-kv", "general.name=str:x"
    result = cli(*arguments, preexec_fn=full_disk(30_000))
    assert (result.returncode, "cannot write" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])

    def cancel(event):
        if getattr(event, "label", "") == "Writing the copy":
            raise Interrupted

    with pytest.raises(Interrupted):
        repair(worker, str(model.file), tmp_path / "fixed.gguf", Settings(override_kv=("a.b=int:1",)), None, cancel)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_command_that_the_doctor_prints_mends_the_starter(starter_q4, tmp_path):
    fault = FAULTS["a zeroed stretch"]._replace(keys={"llama.rope.freq_base": 33333.0})
    faulty = fault.plant(starter_q4, tmp_path / "it's faulty.gguf")
    doctor = cli("doctor", "-m", faulty, "-t", 1, "--original", STARTER, "--only", "original.config")
    _, *arguments = shell.split(doctor.stdout.splitlines()[-1])
    result = cli(*arguments, "-t", 1, "--json", cwd=tmp_path)
    assert [change["name"] for change in result.json["changes"]] == ["llama.rope.freq_base", "blk.14.ffn_up.weight"]
    assert (result.returncode, result.json["remaining"]) == (0, [])
    assert tensors_of(tmp_path / result.json["output"]) == tensors_of(starter_q4)


def test_what_remains_is_said_with_the_next_step(model, tmp_path):
    faulty = damage.rewrite(
        model.file, tmp_path / "faulty.gguf", {"llama.block_count": 1}, without=["output_norm.weight"]
    )
    result = cli("fix", faulty, "-o", tmp_path / "fixed.gguf", "-t", 1)
    assert result.returncode == 1
    assert "llama.block_count: 1 → 2" in result.stdout and "fail file.loads" in result.stdout
    assert f"tokenglass fix {tmp_path / 'fixed.gguf'} --original REPO" in result.stdout
