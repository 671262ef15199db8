import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir

from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.sources import hub_cache, quants
from tokenglass.engine.models.sources.locate import resolve, tokenizer_json

OFFERED = ["mmproj-F16.gguf", "m-BF16.gguf", "m.q8_0.gguf", "m-UD-Q4_K_XL.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.gguf"]


def serve(hub, folder, pattern="*"):
    hub.files = {file.name: file.read_bytes() for file in folder.glob(pattern)}


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        (OFFERED, None, "m-Q4_K_M.gguf"),
        (OFFERED, "Q8_0", "m.q8_0.gguf"),
        (OFFERED, "ud-q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        (OFFERED, "m-BF16.gguf", "m-BF16.gguf"),
        (OFFERED, "f16", None),
        (OFFERED, "Q4_K", None),
        (OFFERED[:3], None, "m.q8_0.gguf"),
        (["model.gguf"], None, "model.gguf"),
        (["m-Q4_K_M-00001-of-00002.gguf", "m-Q2_K.gguf"], None, "m-Q2_K.gguf"),
    ],
)
def test_choosing_a_quantisation(names, quant, chosen):
    assert quants.choose(names, quant) == chosen


def test_local_files(write_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if os.name != "nt":  # where no name has a colon
        assert write_gguf("a:b.gguf") == resolve("a:b.gguf")
    write_gguf("home/split.gguf", split_max_tensors=1)
    assert resolve("~/split-00002-of-00002.gguf") == tmp_path / "home/split-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("absent.gguf", "no such file: absent.gguf"),
        ("absent/model.gguf", "no such file: absent/model.gguf"),
        ("./absent", "no such file"),
        ("models/absent", "no such file"),
        ("a/b/c", "no such file"),
        ("llama3.2:1b", "no such file or Ollama model"),
        ("models", "such as tiny.gguf"),
        ("models/tiny.gguf:f16", "is a file"),
        ("", "empty"),
    ],
)
def test_mistakes_do_not_reach_the_hub(hub, write_gguf, tmp_path, monkeypatch, refusal, spec, message):
    write_gguf("models/tiny.gguf")
    monkeypatch.chdir(tmp_path)
    assert message in refusal(resolve, spec)
    assert hub.requests == []


def test_split_download_reports_progress_then_starts_offline(hub, write_gguf, tmp_path, capfd, refusal):
    write_gguf("m-Q4_K_M.gguf", split_max_tensors=1)
    serve(hub, tmp_path, "*.gguf")
    expected = {(f"Downloading {name}", len(data), len(data)) for name, data in hub.files.items()}
    hub.files |= {"mmproj-Q4_K_M.gguf": b"projector", "m-Q8_0.gguf": b"other"}
    reports = []
    path = resolve("owner/repo", lambda *report: reports.append(report))
    assert len(read_header(path).files) == 2
    assert {report for report in reports if report[1]} == expected
    assert capfd.readouterr() == ("", "")
    assert refusal(resolve, "owner/repo:Q5") == "owner/repo has no Q5; it offers Q4_K_M, Q8_0"
    hub.requests.clear()
    assert resolve("owner/repo") == resolve("owner/repo:q4_k_m") == path
    assert hub.requests == []
    read_header(path).files[1].unlink()
    assert len(read_header(resolve("owner/repo")).files) == 2


def test_safetensors_repository_converts_then_starts_offline(hub, checkpoint):
    assert tokenizer_json(checkpoint.save(shards=2) + ":f16") == checkpoint.folder / "tokenizer.json"
    serve(hub, checkpoint.folder)
    assert tokenizer_json("owner/repo") is None
    path = resolve("owner/repo")
    hub.requests.clear()
    assert read_header(resolve("owner/repo:f16")).quantisation == "F16"
    assert tokenizer_json("owner/repo:f16").read_bytes() == hub.files["tokenizer.json"]
    script = "import sys; from tokenglass.engine.models.sources import locate, stores; locate.resolve('owner/repo');"
    script += "stores.installed(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"huggingface_hub", "gguf", "numpy", "safetensors", "tokenizers", "llama_cpp"} & set(modules)
    shutil.rmtree(hub_cache.root())
    assert resolve("owner/repo") == path
    assert hub.requests == []


@pytest.mark.parametrize(
    ("part", "change"), [("config", {"model_type": "gpt2"}), ("tokenizer", {"normalizer": {"type": "NFC"}})]
)
def test_refusal_comes_before_the_weights_are_downloaded(hub, checkpoint, refusal, part, change):
    getattr(checkpoint, part).update(change)
    checkpoint.save()
    serve(hub, checkpoint.folder)
    assert "convert_hf_to_gguf.py" in refusal(resolve, "owner/repo")
    assert not any("safetensors" in request for request in hub.requests)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ((404, "RepoNotFound"), "no such file or Hugging Face repository"),
        ((403, "GatedRepo"), "is gated"),
        ((403, ""), "HTTP 403"),
        (None, "has no GGUF or safetensors"),
    ],
)
def test_hub_errors(hub, refusal, error, message):
    hub.error = error
    assert message in refusal(resolve, "owner/repo")


def test_offline(hub, refusal, monkeypatch):
    hub.stop()
    assert "connection to Hugging Face failed" in refusal(resolve, "owner/repo")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal(resolve, "owner/repo")


def test_full_disk(hub, refusal, monkeypatch):
    def write(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.files = {"m.gguf": b"GGUF"}
    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    assert "No space left on device" in refusal(resolve, "owner/repo")


def test_the_cache_reads_as_huggingface_hub_reads_it(hub, write_gguf, tmp_path):
    write_gguf("m-Q4_K_M.gguf", split_max_tensors=1)
    serve(hub, tmp_path, "*.gguf")
    resolve("owner/repo")
    (repo,) = scan_cache_dir(hub_cache.root()).repos
    main = repo.refs["main"]
    assert (hub_cache.repos(), hub_cache.snapshots("owner/repo")) == ([repo.repo_id], [main.snapshot_path])
    assert hub_cache.cached_files("owner/repo") == {file.file_name: file.file_path for file in main.files} != {}


@pytest.mark.parametrize("count", range(5))
def test_the_cache_is_where_huggingface_hub_puts_it(count, monkeypatch):
    for index, name in enumerate(["XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"]):
        monkeypatch.setenv(name, f"~/{name}") if index < count else monkeypatch.delenv(name, raising=False)
    code = "from huggingface_hub.constants import HF_HUB_CACHE; print(HF_HUB_CACHE)"
    assert Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip()) == hub_cache.root()
