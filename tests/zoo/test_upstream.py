"""llama.cpp's converter, on tiny checkpoints that transformers makes, against what transformers computes."""

import json
import shutil

import psutil
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tokenglass.configs import InputError
from tokenglass.engine import Engine, Interrupted, Request
from tokenglass.engine.events import Token
from tokenglass.engine.models.convert.upstream import CHECKOUT, TRUST
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER

SIZES = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
IDS = list(range(300, 340))


@pytest.fixture(autouse=True)
def checkout(llama_cpp_models, monkeypatch):
    monkeypatch.setenv(CHECKOUT, str(llama_cpp_models.parent))


def save(folder, kind="qwen3", **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options))
    model.save_pretrained(folder)
    source = snapshot_download(STARTER, allow_patterns=["token*.json"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(f"{source}/{name}", folder / name)
    return model.eval()


def agrees(spec, model):
    with torch.no_grad():
        theirs = model(torch.tensor([IDS])).logits[0, -1].log_softmax(-1)
    with Engine(model=spec, max_tokens=1) as engine:
        token = next(e for e in list(engine.generate(Request([], engine.settings, prompt_ids=IDS))) if type(e) is Token)
    return [each.logprob for each in token.top] == pytest.approx(
        [theirs[each.id].item() for each in token.top], abs=0.05
    )


@pytest.mark.parametrize(
    ("kind", "options"), [("qwen3", {}), ("granite", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_other_architectures_give_the_logits_of_transformers(kind, options, tmp_path):
    assert agrees(f"{tmp_path}:f16", save(tmp_path, kind, **options))


def test_pickled_weights(tmp_path):
    torch.save((model := save(tmp_path)).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert agrees(f"{tmp_path}:f16", model)


def test_gpt2_is_saved_again_for_the_user():
    assert agrees(
        "distilbert/distilgpt2:f16", transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    )


def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    save(folder := tmp_path / "model", "qwen2")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["DreamModel"]}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    with pytest.raises(InputError, match=TRUST):
        resolve(str(folder))
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv(TRUST, "1")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(InputError):
        resolve(str(folder))
    assert (tmp_path / "ran").exists()


def test_refusals_name_the_cause(tmp_path, monkeypatch):
    save(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"converting .* failed: \w"):
        resolve(str(tmp_path))
    (tmp_path / "config.json").write_text('{"architectures": ["NovelForCausalLM"]}')
    with pytest.raises(InputError, match="does not know 'NovelForCausalLM'"):
        resolve(str(tmp_path))
    monkeypatch.setenv(CHECKOUT, str(tmp_path))
    with pytest.raises(InputError, match=r"has no convert_hf_to_gguf\.py"):
        resolve(str(tmp_path))


def test_a_cancel_leaves_no_process_and_no_file(tmp_path, home):
    save(tmp_path)

    def cancel(label, *_):
        if "llama.cpp" in label:
            raise Interrupted

    before = psutil.Process().children()
    with pytest.raises(Interrupted):
        resolve(str(tmp_path), cancel)
    assert (psutil.Process().children(), [file.name for file in (home / "models").iterdir()]) == (before, [".lock"])
