"""Files as publishers make them with llama.cpp's own tools: with an importance matrix, and with mixed types."""

import shutil
import subprocess

import pytest
import torch
import transformers

from support import damage
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Engine
from tokenglass.engine.models.convert.upstream import CHECKOUT
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.original import fetch
from tokenglass.engine.models.sources.stores import STARTER

pytestmark = pytest.mark.skipif(
    not (shutil.which("llama-quantize") and shutil.which("llama-imatrix")),
    reason="llama-quantize and llama-imatrix are not on PATH (conda-forge's llama.cpp has them)",
)

CHECKS = ["original.tensors", "original.layers", "original.logits"]
ALL_PASS = dict.fromkeys(CHECKS, "pass")
# A row must be a multiple of 256 long, or K and IQ types fall back to others.
SIZES = {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.06, "tie_word_embeddings": True}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
EXPERTS = 8
MIXTURES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
}


def run(*command):
    subprocess.run([*map(str, command)], check=True, capture_output=True)


def save_and_convert(folder, llama_cpp_models, kind, **options):
    """Saves a tiny checkpoint with random weights, and returns its GGUF in F16."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data *= torch.exp(torch.randn_like(weight) / 2)  # so that some columns matter more than others
        if "experts" in name:
            weight.data *= 2  # so that they make most of a layer's update
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(fetch(STARTER, silent) / name, folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CHECKOUT, str(llama_cpp_models.parent))
        patch.setenv("TOKENGLASS_HOME", str(folder / "home"))
        return resolve(f"{folder}:f16")


def importance_matrix(model, folder):
    text = folder / "calibration.txt"
    text.write_text(PROSE * 4)
    imatrix = folder / "imatrix.gguf"
    run("llama-imatrix", "-m", model, "-f", text, "-o", imatrix, "-t", 1, "-c", 256, "--chunks", 1, "--no-ppl")
    return imatrix


def quantise(source, folder, file_type, *options):
    path = folder / "quantised.gguf"
    run("llama-quantize", *options, source, path, file_type, 1)
    return path


def types_in(path):
    return {tensor.type for tensor in read_header(path).tensors}


def check(model, original):
    with Engine(model=str(model), threads=1) as engine:
        return {result.id: result for result in examine(engine, engine.settings, CHECKS, True, original=str(original))}


def statuses(results):
    return {name: result.status for name, result in results.items()}


def test_the_starter_in_q3_k_with_an_importance_matrix(starter_f16, tmp_path):
    path = quantise(starter_f16, tmp_path, "Q3_K_S", "--imatrix", importance_matrix(starter_f16, tmp_path))
    assert "Q3_K" in types_in(path)
    results = check(path, STARTER)
    assert statuses(results) == ALL_PASS, results


@pytest.fixture(scope="module")
def dense(llama_cpp_models, tmp_path_factory):
    """A tiny checkpoint's folder, its GGUF and an importance matrix."""
    folder = tmp_path_factory.mktemp("dense")
    model = save_and_convert(folder, llama_cpp_models, "llama")
    return folder, model, importance_matrix(model, tmp_path_factory.mktemp("imatrix"))


@pytest.mark.parametrize("file_type", ["Q2_K", "IQ3_XXS", "IQ2_XS", "IQ1_S"])
def test_coarse_types_with_an_importance_matrix(file_type, dense, tmp_path):
    folder, model, imatrix = dense
    path = quantise(model, tmp_path, file_type, "--imatrix", imatrix, "--token-embedding-type", "q8_0")
    assert file_type in types_in(path)
    results = check(path, folder)
    assert statuses(results) == ALL_PASS, results


@pytest.mark.parametrize("kind", MIXTURES)
def test_each_layers_experts_are_held_to_their_own_type(kind, llama_cpp_models, tmp_path):
    folder = tmp_path / "checkpoint"
    model = save_and_convert(folder, llama_cpp_models, kind, **MIXTURES[kind])
    coarse_experts = ["--tensor-type", r"blk\.0\..*_exps=q3_k", "--tensor-type", r"blk\.2\.ffn_down_exps=q2_k"]
    path = quantise(model, tmp_path, "Q8_0", *coarse_experts)
    assert types_in(path) == {"F32", "Q8_0", "Q3_K", "Q2_K"}
    results = check(path, folder)
    assert statuses(results) == ALL_PASS, results

    experts = damage.tensor(path, "blk.1.ffn_down_exps.weight").reshape(EXPERTS, -1)
    experts[5] = experts[4]
    results = check(path, folder)
    assert "blk.1.ffn_down_exps.weight differs in 256 rows, from 1280 to 1535" in results["original.tensors"].summary
    assert (results["original.layers"].status, results["original.layers"].evidence["first_layer"]) == ("fail", 1)
