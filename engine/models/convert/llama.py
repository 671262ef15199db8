"""How a Llama checkpoint maps to GGUF."""

from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from tokenglass.engine.models.checkpoint import read_json
from tokenglass.engine.models.convert.plan import Floats, Inexact, Layers, Metadata, Plan, Positive, Size, Weight


class Rope(BaseModel, extra="forbid"):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    type: Literal["default", "linear", "llama3"] = "default"  # the older spelling
    rope_theta: Positive | None = None
    partial_rotary_factor: Literal[1] = 1
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 8192


class Config(BaseModel):
    """The fields that affect inference, limited to the values that llama.cpp's "llama" graph reproduces."""

    architectures: list[Literal["LlamaForCausalLM"]] = []
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: Rope | None = Field(None, validation_alias=AliasChoices("rope_parameters", "rope_scaling"))
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Literal[1] = 1


def plan(folder: Path) -> Plan:
    return plan_for(Config.model_validate(read_json(folder / "config.json")))


def plan_for(config: Config) -> Plan:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_size = config.head_dim or config.hidden_size // heads
    if not head_size or head_size % 2 or heads % kv_heads:
        raise Inexact(f"{heads} heads of size {head_size} with {kv_heads} key-value heads is not a valid layout")
    rope = config.rope_scaling or Rope()
    base = rope.rope_theta or config.rope_theta
    metadata: Metadata = {
        "llama.vocab_size": config.vocab_size,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.block_count": config.num_hidden_layers,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.key_length": head_size,
        "llama.attention.value_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.dimension_count": head_size,
        "llama.rope.freq_base": float(base),
    }
    computed = {}
    if "linear" in (rope.rope_type, rope.type):
        metadata |= {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": rope.factor}
    elif "llama3" in (rope.rope_type, rope.type):
        computed["rope_freqs.weight"] = llama3_divisors(rope, base, head_size)
    weights = _weights(config, heads * head_size, kv_heads * head_size, head_size)
    return Plan("llama", config.vocab_size, metadata, weights, r".*\.rotary_emb\.inv_freq|lm_head\.weight", computed)


def _weights(config: Config, query: int, key: int, head_size: int) -> dict[str, Weight]:
    width, hidden = config.hidden_size, config.intermediate_size
    interleave = partial(_interleave, head_size=head_size)
    weights = {
        "token_embd.weight": Weight("model.embed_tokens.weight", (config.vocab_size, width)),
        "output_norm.weight": Weight("model.norm.weight", (width,)),
    }
    if not config.tie_word_embeddings:
        weights["output.weight"] = Weight("lm_head.weight", (config.vocab_size, width))
    for layer in range(config.num_hidden_layers):
        for name, source, shape, transform in (
            ("attn_norm", "input_layernorm", (width,), None),
            ("attn_q", "self_attn.q_proj", (query, width), interleave),
            ("attn_k", "self_attn.k_proj", (key, width), interleave),
            ("attn_v", "self_attn.v_proj", (key, width), None),
            ("attn_output", "self_attn.o_proj", (width, query), None),
            ("ffn_norm", "post_attention_layernorm", (width,), None),
            ("ffn_gate", "mlp.gate_proj", (hidden, width), None),
            ("ffn_up", "mlp.up_proj", (hidden, width), None),
            ("ffn_down", "mlp.down_proj", (width, hidden), None),
        ):
            weights[f"blk.{layer}.{name}.weight"] = Weight(f"model.layers.{layer}.{source}.weight", shape, transform)
    return weights


def _interleave(weight: Floats, head_size: int) -> Floats:
    """transformers rotates a head's row i with row i + half; llama.cpp rotates neighbouring rows."""
    within_head = np.arange(head_size).reshape(2, -1).T.ravel()
    rows = np.arange(0, len(weight), head_size)[:, None] + within_head
    return np.take(weight, rows.ravel(), axis=0)


def llama3_divisors(rope: Rope, base: float, head_size: int) -> Floats:
    """Llama 3 slows the frequencies that turn few times in the original context, and blends those in between."""
    turns = rope.original_max_position_embeddings * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * np.pi)
    speed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / speed, np.float32)
