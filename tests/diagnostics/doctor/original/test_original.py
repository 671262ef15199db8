"""The checks that need no torch, on the starter and on faulty copies. tests/zoo has every fault, and transformers."""

import hashlib

import numpy as np
import pytest

from support import cli, damage, posix_only
from support.faults import FAULTS
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Engine, InputError
from tokenglass.engine.models.convert import upstream
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources.original import fetch
from tokenglass.engine.models.sources.stores import EMBEDDER, STARTER

STATIC = [f"original.{name}" for name in ("config", "tokenizer", "template", "special_tokens", "tensors")]
BY_ORIGINAL = {
    "a third of the RoPE base": "config",
    "GPT-2's pre-tokenizer": "tokenizer",
    "two tokens exchanged": "tokenizer",
    "no newline after the role": "template",
    "a start token that was never trained": "special_tokens",
    "the turn's opener as the end token": "special_tokens",
    "trimmed messages": "template",
    "a word typed as a control token": "tokenizer",
    "an end token after every text": "special_tokens",
    "gate and up exchanged": "tensors",
    "a tensor a tenth too small": "tensors",
    "one embedding lost": "tensors",
}
ALONE = [
    *("no pre-tokenizer", "Llama 3's pre-tokenizer", "a full stop as the end token", "no system prompt"),
    *("only the last turns", "no generation prompt", "no end of turn", "a foreign start token", "Llama 3's template"),
    *("a zeroed stretch", "a repeated stretch", "one tensor twice"),
]


@pytest.fixture(scope="module")
def worker():
    with Engine(threads=1, context=256) as engine:
        yield engine


@pytest.fixture
def planted(starter, tmp_path):
    yield lambda name: FAULTS[name].plant(starter, tmp_path / "faulty.gguf")
    (tmp_path / "faulty.gguf").unlink()


def checked(worker, model, *only, original=None):
    return list(examine(worker, worker.settings.changed(model=str(model)), only, True, original=original))


def test_the_starter_is_its_original(starter):
    result = cli("doctor", "-m", starter, "-t", 1, "--original", STARTER, "--only", ",".join(STATIC), "--json")
    checks = result.json["checks"]
    assert [(each["id"], each["status"]) for each in checks] == [(name, "pass") for name in STATIC]
    assert (checks[-1]["evidence"]["compared"], checks[-1]["evidence"]["not_compared"]) == (272, [])
    assert {each["reference"] for each in checks} == {"the original's files"}


@pytest.mark.parametrize("name", BY_ORIGINAL)
@pytest.mark.slow
def test_the_original_names_a_fault(name, worker, planted):
    (result,) = checked(worker, planted(name), f"original.{BY_ORIGINAL[name]}", original=STARTER)
    assert (result.status, FAULTS[name].named in result.summary) == (FAULTS[name].status, True), result.summary


@pytest.mark.parametrize("name", ALONE)
def test_the_file_alone_shows_a_fault(name, worker, planted):
    result = checked(worker, planted(name), FAULTS[name].alone)[0]
    assert (result.id, result.status, result.reference) == (FAULTS[name].alone, "fail", "the file alone")


@posix_only("symbolic links")
def test_a_checksum_is_that_of_the_store(worker, tiny, tmp_path):
    (tmp_path / "blobs").mkdir()
    path = damage.copy(tiny(), tmp_path)
    blob = path.rename(tmp_path / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest())
    path.symlink_to(blob)
    assert [each.status for each in checked(worker, path, "weights.checksum")] == ["pass"]
    damage.tensor(blob, "blk.1.ffn_up.weight")[3, 5] ^= 1
    assert [each.status for each in checked(worker, path, "weights.checksum")] == ["fail"]


def test_what_is_not_the_original_is_refused(worker, starter, tmp_path):
    for original, cause in ((EMBEDDER, "a different model"), (tmp_path, "no config.json"), (starter, "is a file")):
        with pytest.raises(InputError, match=cause):
            checked(worker, starter, "original", original=str(original))
    with pytest.raises(InputError, match="need --original"):
        checked(worker, starter, "original")


def test_a_tensor_that_the_original_lacks(worker, starter, tmp_path):
    extra = {"rope_freqs.weight": np.full(32, 8, "f"), "blk.3.attn_output.bias": np.ones(576, "f")}
    path = damage.rewrite(starter, tmp_path / "faulty.gguf", extra=extra)
    results = checked(worker, path, "original.config", "original.tensors", original=STARTER)
    assert [(each.status, name in each.summary) for each, name in zip(results, extra, strict=True)] == [
        ("fail", True)
    ] * 2


@posix_only("symbolic links")
def test_an_original_that_cannot_be_compared_gives_no_verdict(worker, starter, tmp_path):
    for file in fetch(STARTER, silent).iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text("{% for x in")
    assert [each.status for each in checked(worker, starter, "original.template", original=str(tmp_path))] == ["skip"]
    for name in ("model.safetensors", "config.json"):
        (tmp_path / name).unlink()
    (tmp_path / "pytorch_model.bin").touch()
    for config, cause in (("{}", "no hidden_size"), ('{"hidden_size": 576, "num_hidden_layers": 12}', "12 layers")):
        (tmp_path / "config.json").write_text(config)
        with pytest.raises(InputError, match=cause):
            checked(worker, starter, "original", original=str(tmp_path))


def test_a_source_that_the_file_names_is_offered(tiny):
    model = tiny(metadata=(("general.source.repo_url", "https://huggingface.co/owner/model"),))
    assert "--original owner/model" in cli("doctor", "-m", model, "--only", "file.structure").stderr
    assert "--original" not in cli("doctor", "-m", tiny(), "--only", "file.structure").stderr


@pytest.mark.slow
def test_why_names_the_key_and_what_it_rests_on(planted):
    cli("run", "-m", planted("a third of the RoPE base"), "-t", 1, "-c", 256, "-n", 4, "Hi")
    found = cli("why", "--original", STARTER, "--json").json
    assert (found["verdict"], found["reference"]) == ("model_file", "the original's files")
    assert "--override-kv llama.rope.freq_base=float:100000" in found["advice"]


@pytest.mark.skipif(upstream.installed(), reason="the `original` extra is installed")
def test_without_torch_the_rest_says_what_to_install(worker, starter):
    results = checked(worker, starter, "original.layers", "original.logits", original=STARTER)
    assert [(each.status, "pip install" in each.summary) for each in results] == [("skip", True)] * 2
