import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llama_cpp import Llama

from tokenglass.configs import paths
from tokenglass.engine.models.convert import vocabulary
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.sources.locate import resolve

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}


def load(path, **options):
    return Llama(str(path), n_ctx=128, n_threads=1, n_threads_batch=1, verbose=False, **options)


def leftovers():
    return [file.name for file in paths.models_dir().glob("*") if file.name != ".lock"]


def forward(tensors, ids, frequencies):
    """The tiny checkpoint's logits, computed as transformers defines a Llama."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def rotate(x):
        angles = np.tile(np.outer(np.arange(len(ids)), frequencies), 2)[:, None]
        return x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], -1) * np.sin(angles)

    x = tensors["model.embed_tokens.weight"][ids]
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{name}_proj").reshape(len(ids), -1, 16) for name in "qkv")
        scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotate(q), rotate(k).repeat(2, 1)) / 4))
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + linear(mixed.reshape(x.shape), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def test_f16_starter_reproduces_transformers(starter_f16, transformers):
    model = load(starter_f16)
    for case in transformers["greedy"]:
        tokens = model.generate(case["prompt_ids"], temp=0, repeat_penalty=1.0)
        assert [next(tokens) for _ in case["greedy_ids"]] == case["greedy_ids"]


def test_starter_metadata(starter):
    header = read_header(starter)
    ids = [header.metadata[f"tokenizer.ggml.{key}"] for key in ("bos_token_id", "eos_token_id", "add_bos_token", "pre")]
    assert (header.quantisation, header.parameters, ids) == ("Q8_0", 134_515_008, [1, 2, False, "smollm"])
    assert "<|im_start|>" in header.metadata["tokenizer.chat_template"]


def test_minilm_reproduces_transformers(minilm, transformers):
    assert read_header(minilm).metadata["tokenglass.max_sequence_length"] == 256
    model = load(minilm, embedding=True)
    for case in transformers["embeddings"][:3]:  # the others are in scripts that llama.cpp's WordPiece splits wrongly
        assert np.dot(model.embed(case["text"], normalize=True), case["embedding"]) > 0.999


@pytest.mark.parametrize(
    ("config", "slowdown"),
    [
        ({}, 1),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 4),
        ({"rope_scaling": LLAMA3_ROPE}, [1, 3.2996, 8, 8, 8, 8, 8, 8]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, 100 ** (np.arange(8) / 8)),
    ],
)
def test_sharded_untied_checkpoint_gives_the_same_logits(checkpoint, config, slowdown):
    checkpoint.config |= config
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["lm_head.weight"].astype(np.float16)
    ids = list(range(40, 80))
    model = load(resolve(checkpoint.save(shards=3) + ":f32"), logits_all=True)
    model.eval(ids)
    expected = forward(checkpoint.tensors, ids, 1e4 ** (-np.arange(8) / 8) / slowdown)
    np.testing.assert_allclose(model.scores[: len(ids)], expected, atol=0.05)


def test_llama3_tokenizer_template_and_special_ids(checkpoint):
    steps = [step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step for step in vocabulary.LLAMA3_SPLIT]
    single = [{"SpecialToken": {"id": "<|a|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    checkpoint.tokenizer["model"]["ignore_merges"] = True
    checkpoint.tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    checkpoint.tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<|a|>": {"id": "<|a|>", "ids": [257], "tokens": ["<|a|>"]}},
    }
    spec = checkpoint.save()
    (checkpoint.folder / "chat_template.jinja").write_text("{{ messages }}")
    header = read_header(resolve(spec))
    keys = ("pre", "add_bos_token", "bos_token_id", "eos_token_id", "eot_token_id")
    assert [header.metadata[f"tokenizer.ggml.{key}"] for key in keys] == ["llama-bpe", True, 257, 258, 259]
    assert header.metadata["tokenizer.chat_template"] == "{{ messages }}"
    types = {tensor.name: tensor.type for tensor in header.tensors}
    assert [types[f"blk.0.ffn_{name}.weight"] for name in ("up", "down", "norm")] == ["Q8_0", "F16", "F32"]


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("config", {"model_type": "qwen3"}, "'qwen3'"),
        ("config", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("config", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("config", {"rope_scaling": {"rope_type": "yarn"}}, "'yarn'"),
        ("config", {"quantization_config": {"bits": 4}}, "already quantised"),
        ("config", {"num_hidden_layers": 3}, "is missing"),
        ("config", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("config", {"intermediate_size": 64}, "has shape"),
        ("config", {"vocab_size": 200}, "ids beyond"),
        ("tokenizer", {"normalizer": {"type": "NFKC"}}, "normalizer"),
        ("tokenizer", {"pre_tokenizer": {"type": "Whitespace"}}, "not byte-level BPE"),
        ("tokenizer", {"model": 3}, "does not load"),
        ("tensors", {"extra": np.zeros(1, np.float32)}, "'extra' is unexpected"),
        ("tensors", {"model.norm.weight": np.zeros(64, np.int8)}, "is I8"),
        ("tensors", {"lm_head.weight": np.full((264, 64), np.nan, np.float32)}, "NaN"),
    ],
)
def test_inexact_conversions_are_refused(checkpoint, refusal, part, change, reason):
    getattr(checkpoint, part).update(change)
    message = refusal(resolve, checkpoint.save())
    assert reason in message
    assert "convert_hf_to_gguf.py" in message
    assert leftovers() == []


def test_different_token_ids_are_never_published(checkpoint, refusal):
    checkpoint.tokenizer["added_tokens"][0]["rstrip"] = True
    assert "different ids" in refusal(resolve, checkpoint.save())
    assert leftovers() == []


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "'Dense' module"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "'max_tokens' pooling"),
        ("modules.json", [], "not WordPiece"),
    ],
)
def test_inexact_encoders_are_refused(checkpoint, refusal, name, content, reason):
    checkpoint.config["model_type"] = "bert"
    spec = checkpoint.save()
    (checkpoint.folder / "1_Pooling").mkdir()
    (checkpoint.folder / name).write_text(json.dumps(content))
    assert reason in refusal(resolve, spec)


def test_broken_checkpoint_files(checkpoint, refusal):
    spec = checkpoint.save(shards=2)
    assert "not to iq1_s" in refusal(resolve, f"{spec}:iq1_s")
    shard = checkpoint.folder / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "truncated" in refusal(resolve, spec)
    shard.unlink()
    assert "no model-1.safetensors" in refusal(resolve, spec)
    (checkpoint.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert "in its own folder" in refusal(resolve, spec)
    (checkpoint.folder / "config.json").write_text("{")
    assert "not valid JSON" in refusal(resolve, spec)


def test_converts_once_until_the_source_or_the_result_changes(checkpoint):
    spec = checkpoint.save()
    finished = []

    def run(_=None):
        return resolve(spec, lambda label, done, total: done == total > 0 and finished.append(label))

    with ThreadPoolExecutor(2) as pool:
        (path,) = set(pool.map(run, range(3)))
    assert len(finished) == 1
    before = read_header(path).fingerprint
    checkpoint.tensors["model.norm.weight"] *= 2
    checkpoint.save()
    assert read_header(run()).fingerprint != before
    path.write_bytes(b"GGUF")
    assert read_header(run()).tensors
    assert len(finished) == 3


def test_an_interrupted_conversion_leaves_nothing(checkpoint):
    def interrupt(label, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve(checkpoint.save(), interrupt)
    assert leftovers() == []
