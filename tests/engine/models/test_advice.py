import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest

from support import cli
from support import tiny as generated
from tokenglass.configs import Settings, loader
from tokenglass.configs.schema import DEFAULT
from tokenglass.diagnostics import traces
from tokenglass.engine import Engine
from tokenglass.engine.models.sources import quants, stores
from tokenglass.engine.models.sources.locate import resolve

ADVISING = (("general.sampling.temp", 0.6), ("general.sampling.top_k", 1), ("general.sampling.mirostat", 2))


def run(model, *arguments):
    result = cli("run", "-m", model, "-t", 1, "-n", 6, "--ignore-eos", "--json", *arguments, "hi")
    assert result.returncode == 0, result.stderr
    return result.json


def sources(reply, *names):
    return [tuple(reply["settings"][name].values()) for name in names]


@pytest.mark.slow
def test_the_files_advice_is_used_under_all_that_the_user_sets(tiny, home):
    model = tiny(metadata=ADVISING)
    gguf = "the GGUF's general.sampling"
    advised = run(model, "--seed", 1)
    assert sources(advised, "temperature", "top_k", "top_p") == [(0.6, gguf), (1, gguf), (0.95, "default")]
    assert advised["tokens"] == run(model, "--seed", 2)["tokens"] == run(tiny(), "--temp", 0)["tokens"]
    assert "mirostat = 2" in advised["notices"][0]
    assert traces.load(Path(advised["trace"])).settings_with_origins == {
        **advised["settings"],
        "stop": {"value": (), "origin": "default"},
        "logit_bias": {"value": (), "origin": "default"},
    }
    assert f"temperature 0.6, top_k 1 ({gguf})" in " ".join(cli("trace", "show", advised["trace"]).stdout.split())
    assert sources(run(model, "--no-model-defaults"), "top_k") == [(40, "default")]
    (home / "settings.toml").write_text("top_k = 40")
    assert sources(run(model, "--temp", 0.7), "temperature", "top_k") == [(0.7, "flag"), (40, "settings.toml")]
    assert sources(run(model, "--preset", "precise"), "top_k") == [(20, "preset precise")]


def test_a_value_given_at_its_default_still_overrules_the_model():
    advice = {"top_k": (5, "the model")}
    for given in (Settings(top_k=40), Settings().changed(top_k=40), loader.load({"top_k": 40})):
        assert pickle.loads(pickle.dumps(given)).changed(seed=1).advised(advice).top_k == 40
        assert given.changed(top_k=DEFAULT).advised(advice).top_k == 5
        assert given == Settings() and "origins" not in vars(given)


def test_generation_config_outlives_its_checkpoint(checkpoint):
    spec = checkpoint.save()
    (checkpoint.folder / "generation_config.json").write_text('{"top_p": 0.8, "temperature": "hot", "eos_token_id": 1}')
    path = resolve(spec)
    shutil.rmtree(checkpoint.folder)
    reply = run(path, "--raw")
    assert sources(reply, "top_p", "temperature") == [(0.8, "generation_config.json"), (0.7, "default")]
    assert reply["notices"] == ["Not applied from generation_config.json: temperature = 'hot'."]


def test_a_model_that_asks_not_to_sample_is_greedy(tiny, tmp_path):
    model = shutil.copy(tiny(metadata=ADVISING), tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false}', encoding="utf-8-sig")
    assert sources(run(model), "temperature") == [(0, "generation_config.json")]


@pytest.fixture
def pull(tmp_path):
    """Lays out a model as `ollama pull` would, and gives the path of its last layer."""

    def write(name, **layers):
        store = tmp_path / "ollama_models"
        listed = []
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        for kind, data in layers.items():
            digest = hashlib.sha256(data).hexdigest()
            blob = store / "blobs" / f"sha256-{digest}"
            blob.write_bytes(data)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        folder = store / "manifests" / "registry.ollama.ai" / "library" / name
        folder.mkdir(parents=True)
        (folder / "latest").write_text(json.dumps({"layers": listed}))
        return blob

    return write


@pytest.mark.slow
def test_an_ollama_fine_tune_is_not_its_base(tiny, pull, tmp_path):
    weights = Path(tiny()).read_bytes()
    lora = generated.adapter(tmp_path / "a.gguf")
    pull("base", model=weights)
    params = b'{"temperature": 0, "num_ctx": 512, "stop": ["zz"], "mirostat_tau": 5}'
    blob = pull(
        "tuned", model=weights, system=b"Be odd.", params=params, template=b"{{ .Prompt }}", adapter=lora.read_bytes()
    )
    tuned = run("tuned", "--save")
    by_flags = run(tiny(), "--lora", lora, "--temp", 0, "-sys", "Be odd.")
    assert (tuned["prompt_ids"], tuned["tokens"], tuned["kv"]["capacity"]) == (
        by_flags["prompt_ids"],
        by_flags["tokens"],
        512,
    )
    assert tuned["tokens"] != run("base", "--temp", 0, "-sys", "Be odd.")["tokens"]
    assert ["mirostat_tau" in tuned["notices"][0], "template" in tuned["notices"][1]] == [True, True]
    assert cli("trace", "replay", tuned["trace"], "--json").json["identical"]
    assert {each.spec for each in stores.installed()} == {"base:latest", "tuned:latest"}
    with Engine(model="tuned", threads=1, max_tokens=0) as engine:
        assert "Be odd." not in engine.chat("hi", system="Be even.").prompt.text
    for flags in (["--no-model-defaults"], ["--lora", f"{lora}:0.5"]):
        assert "own adapter is not applied" in " ".join(run("tuned", *flags)["notices"])
    run("tuned", "--save", "-sys", "")
    assert "Be odd." not in traces.load(Path(run("tuned", "--continue")["trace"])).prompt.text
    pull("odd", model=weights, params=b"null")
    assert "params layer" in run("odd")["notices"][0]
    blob.unlink()
    assert "adapter layer of Ollama's tuned:latest is missing" in cli("run", "-m", "tuned", "hi").stderr


def test_an_ollama_projector_is_not_called_unapplied(tiny_eyes, pull):
    files = tiny_eyes()
    pull("eyes", model=Path(files["model"]).read_bytes(), projector=Path(files["mmproj"]).read_bytes())
    assert run("eyes")["notices"] == []


@pytest.mark.parametrize("architecture", ["gptoss", "gemma3", "qwen35", "mistral3x"])
@pytest.mark.slow
def test_a_file_that_only_ollama_loads_is_not_called_damaged(architecture, tiny, pull):
    pull("theirs", model=Path(tiny(architecture, experts=True)).read_bytes())
    ran = cli("run", "-m", "theirs", "hi")
    examined = cli("doctor", "-m", "theirs", "--only", "file")
    if architecture == "mistral3x":
        assert ("only Ollama" in ran.stderr, examined.returncode) == (False, 1)
    else:
        assert (ran.returncode, examined.returncode, "fail" in examined.stdout.lower()) == (2, 2, False)
        assert all("--url http://localhost:11434/v1 -m theirs:latest" in each.stderr for each in (ran, examined))


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        ("Q2_K Q3_K_M BF16", "Q3_K_M"),
        ("Q2_K Q6_K F16", "Q6_K"),
        ("IQ2_M Q5_K_M Q8_0", "Q5_K_M"),
        ("Q4_0 Q4_K_S Q4_K_M IQ4_XS", "Q4_K_M"),
        ("F32 BF16 F16", "F16"),
        ("big UD-Q3_K_XL", "UD-Q3_K_XL"),
    ],
)
def test_without_a_tag_the_nearest_in_bits_is_taken(offered, chosen):
    assert quants.choose([f"m-{each}.gguf" for each in offered.split()], None) == f"m-{chosen}.gguf"


@pytest.mark.parametrize("sidecar", ["mtp-m", "m-mtp", "m.eagle3", "dflash-m", "m-DFlash", "x_dspark", "m-MTP"])
def test_a_draft_is_never_the_model(sidecar):
    names = [f"{sidecar}-Q4_K_M.gguf", "model-long-name-Q8_0.gguf"]
    assert (quants.choose(names, None), quants.choose(names, "Q4_K_M")) == (names[1], None)
    assert quants.choose(names[:1], None) == (names[0] if sidecar == "m-MTP" else None)
    assert quants.choose(["smtp-helper-Q8_0.gguf"], None)


def test_a_draft_is_known_by_its_folder_or_its_last_word():
    assert quants.choose(["MTP/m-Q4_K_M.gguf", "m-Q8_0.gguf"], None) == "m-Q8_0.gguf"
    assert quants.choose(["m-Q8_0-MTP.gguf"], None) is None


def test_an_advised_context_does_not_stop_an_encoder(minilm, pull):
    pull("embedder", model=minilm.read_bytes(), params=b'{"num_ctx": 8192}')
    assert cli("embed", "-m", "embedder", "-t", 1, "--text", "hello").returncode == 0


def test_a_checkpoint_is_quantised_by_the_library(checkpoint, home):
    found = cli("inspect", "-m", f"{checkpoint.save()}:q4_k_m", "--json").json
    assert found["quantisation"] == "Q4_K_M"
    assert sorted(file.suffix for file in (home / "models").iterdir() if file.name != ".lock") == [".gguf", ".json"]
