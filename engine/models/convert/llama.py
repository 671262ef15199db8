"""How a Llama checkpoint maps to GGUF."""

from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from tokenglass.engine.models.checkpoint import read_config
from tokenglass.engine.models.convert.plan import (
    ConversionPlan,
    Floats,
    Inexact,
    LayerCount,
    Metadata,
    Positive,
    Size,
    Weight,
)


class Rope(BaseModel, extra="forbid"):
    """How a checkpoint scales RoPE. An unknown field is refused, since it may change the angles."""

    rope_type: Literal["default", "linear", "llama3"] = "default"
    type: Literal["default", "linear", "llama3"] = "default"  # the older spelling
    rope_theta: Positive | None = None
    partial_rotary_factor: Literal[1] = 1
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 8192


class LlamaConfig(BaseModel):
    """The fields that affect inference, limited to the values that llama.cpp's "llama" graph reproduces."""

    architectures: list[Literal["LlamaForCausalLM"]] = []
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: Rope | None = Field(default=None, validation_alias=AliasChoices("rope_parameters", "rope_scaling"))
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Literal[1] = 1

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def plan(folder: Path) -> ConversionPlan:
    """The plan for a Llama checkpoint."""
    return plan_for(LlamaConfig.model_validate(read_config(folder)))


def plan_for(config: LlamaConfig) -> ConversionPlan:
    """The plan for a Llama with this configuration, which may be one part of a larger checkpoint."""
    heads = config.num_attention_heads
    kv_heads = config.kv_heads
    head_size = config.head_size
    if not head_size or head_size % 2 or heads % kv_heads:
        raise Inexact(f"{heads} heads of size {head_size} with {kv_heads} key-value heads is not a valid layout")

    rope = config.rope_scaling or Rope()
    rope_base = rope.rope_theta or config.rope_theta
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
        "llama.rope.freq_base": float(rope_base),
    }
    computed = {}
    if "linear" in (rope.rope_type, rope.type):
        metadata["llama.rope.scaling.type"] = "linear"
        metadata["llama.rope.scaling.factor"] = rope.factor
    elif "llama3" in (rope.rope_type, rope.type):
        computed["rope_freqs.weight"] = llama3_divisors(rope, rope_base, head_size)
    return ConversionPlan(
        architecture="llama",
        vocab_size=config.vocab_size,
        metadata=metadata,
        weights=_weights(config),
        unused=r".*\.rotary_emb\.inv_freq|lm_head\.weight",
        computed=computed,
    )


def _weights(config: LlamaConfig) -> dict[str, Weight]:
    """The source of each tensor, by its GGUF name."""
    width = config.hidden_size
    weights = {
        "token_embd.weight": Weight("model.embed_tokens.weight", (config.vocab_size, width)),
        "output_norm.weight": Weight("model.norm.weight", (width,)),
    }
    if not config.tie_word_embeddings:
        weights["output.weight"] = Weight("lm_head.weight", (config.vocab_size, width))
    for layer in range(config.num_hidden_layers):
        weights |= _layer_weights(config, layer)
    return weights


def _layer_weights(config: LlamaConfig, layer: int) -> dict[str, Weight]:
    """The source of each tensor of one layer, by its GGUF name."""
    width = config.hidden_size
    ffn_width = config.intermediate_size
    query_width = config.num_attention_heads * config.head_size
    kv_width = config.kv_heads * config.head_size
    interleave = partial(_interleave, head_size=config.head_size)
    block = f"blk.{layer}"
    source = f"model.layers.{layer}"
    return {
        f"{block}.attn_norm.weight": Weight(f"{source}.input_layernorm.weight", (width,)),
        f"{block}.attn_q.weight": Weight(f"{source}.self_attn.q_proj.weight", (query_width, width), interleave),
        f"{block}.attn_k.weight": Weight(f"{source}.self_attn.k_proj.weight", (kv_width, width), interleave),
        f"{block}.attn_v.weight": Weight(f"{source}.self_attn.v_proj.weight", (kv_width, width)),
        f"{block}.attn_output.weight": Weight(f"{source}.self_attn.o_proj.weight", (width, query_width)),
        f"{block}.ffn_norm.weight": Weight(f"{source}.post_attention_layernorm.weight", (width,)),
        f"{block}.ffn_gate.weight": Weight(f"{source}.mlp.gate_proj.weight", (ffn_width, width)),
        f"{block}.ffn_up.weight": Weight(f"{source}.mlp.up_proj.weight", (ffn_width, width)),
        f"{block}.ffn_down.weight": Weight(f"{source}.mlp.down_proj.weight", (width, ffn_width)),
    }


def _interleave(weight: Floats, head_size: int) -> Floats:
    """Reorder the rows of each head for llama.cpp's RoPE.

    transformers rotates a head's row i with row i + half, and llama.cpp rotates neighbouring rows.
    """
    halves = np.arange(head_size).reshape(2, -1)
    order_within_head = halves.T.ravel()
    head_starts = np.arange(0, len(weight), head_size)
    rows = head_starts[:, None] + order_within_head
    return np.take(weight, rows.ravel(), axis=0)


def llama3_divisors(rope: Rope, base: float, head_size: int) -> Floats:
    """What each RoPE frequency is divided by under Llama 3's scaling.

    It slows the frequencies that turn few times in the original context, keeps those that turn often, and blends those
    in between.
    """
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
    speeds = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / speeds, np.float32)
