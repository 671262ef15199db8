import json
import shutil

import pytest

from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import installed


@pytest.fixture
def add_ollama(tmp_path, write_gguf):
    def add(name, digit):
        manifest = tmp_path / "ollama_models/manifests" / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digit * 64}"}
        manifest.write_text(json.dumps({"layers": [layer]}))
        return manifest, write_gguf(f"ollama_models/blobs/sha256-{digit * 64}")

    return add


def test_every_store_is_listed_with_a_spec_that_resolves(write_gguf, add_ollama, checkpoint):
    write_gguf("hf_hub_cache/models--owner--repo/snapshots/abc/Q8_0/m-Q8_0.gguf", split_max_tensors=1)
    write_gguf("llama_cache/flat.gguf")
    write_gguf("home/.lmstudio/models/owner/repo/studio.gguf")
    add_ollama("registry.ollama.ai/library/llama3.2/1b", "a")
    add_ollama("registry.ollama.ai/someone/tuned/latest", "b")
    resolve(checkpoint.save() + ":f16")
    models = installed()
    assert [(model.store, model.name) for model in models] == [
        ("Tokenglass", "tiny-llama F16"),
        ("Hugging Face", "owner/repo:Q8_0"),
        ("llama.cpp", "flat"),
        ("LM Studio", "studio"),
        ("Ollama", "llama3.2:1b"),
        ("Ollama", "someone/tuned:latest"),
    ]
    for model in models:
        assert resolve(model.spec) == model.path
        assert model.size == read_header(model.path).size
    assert resolve("someone/tuned") == models[-1].path
    shutil.rmtree(checkpoint.folder)
    assert resolve(installed()[0].spec) == models[0].path


def test_broken_entries_are_left_out(write_gguf, add_ollama, tmp_path):
    assert installed() == []
    good = write_gguf("llama_cache/good.gguf")
    write_gguf("llama_cache/mmproj-good.gguf")
    write_gguf("llama_cache/half-00001-of-00002.gguf")
    good.with_name("page.gguf").write_text("<html>")
    good.with_name("dead.gguf").symlink_to(tmp_path / "absent")
    good.with_name("loop").symlink_to(good.parent)
    add_ollama("host/library/no-blob/latest", "a")[1].unlink()
    add_ollama("host/library/no-json/latest", "b")[0].write_text("{")
    add_ollama("host/library/no-layers/latest", "c")[0].write_text('{"layers": null}')
    assert [model.path for model in installed()] == [good]


def test_ollamas_second_layout_is_read_and_holds_over_the_first(tmp_path, write_gguf, add_ollama):
    store = tmp_path / "ollama_models"

    def manifest(digit, runner):
        write_gguf(f"ollama_models/blobs/sha256-{digit * 64}")
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digit * 64}"}
        return {"runner": runner, "layers": [layer]}

    def reference(digit, runner, content=None):
        if content:
            (store / "blobs" / f"sha256-{digit * 64}").write_text(json.dumps(content))
        return {"runner": runner, "digest": f"sha256:{digit * 64}"}

    def tag(name, content):
        file = store / "manifests-v2" / name
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(content))

    add_ollama("registry.ollama.ai/library/both/latest", "1")
    add_ollama("registry.ollama.ai/library/old/latest", "2")
    tag("ollama.com/library/both/latest", manifest("3", "llamacpp"))
    tag("localhost%3A5000/me/own/v1", manifest("4", "ggml"))
    runners = [reference("a", "ggml", manifest("5", "ggml")), reference("b", "llamacpp", manifest("6", "llamacpp"))]
    tag("ollama.com/library/listed/latest", {"manifests": [reference("c", "mlx"), *runners]})
    tag(
        "ollama.com/me/half-pulled/latest",
        {"manifests": [reference("d", "llamacpp"), manifest("8", "llamacpp"), manifest("7", "ggml")]},
    )
    (store / "blobs" / f"sha256-{'8' * 64}").unlink()
    tag("ollama.com/library/only-mlx/latest", {"manifests": [reference("c", "mlx")]})
    assert {model.name: model.path.name[-1] for model in installed()} == {
        "both:latest": "3",
        "old:latest": "2",
        "localhost:5000/me/own:v1": "4",
        "listed:latest": "6",
        "me/half-pulled:latest": "7",
    }
    assert resolve("listed").name.endswith("6")
