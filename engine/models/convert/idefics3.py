"""How an Idefics3 checkpoint, such as SmolVLM, maps to two GGUF files: a Llama, and its SigLIP projector."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from tokenglass.engine.models.checkpoint import PREPROCESSOR, read_config, read_json_or_empty
from tokenglass.engine.models.convert import llama
from tokenglass.engine.models.convert.plan import (
    ConversionPlan,
    LayerCount,
    Metadata,
    Positive,
    Size,
    Weight,
    weight_and_bias,
)

_TEXT_MODEL = "model.text_model"
_VISION_MODEL = "model.vision_model"
_COLOUR_CHANNELS = 3


class Idefics3TextConfig(llama.LlamaConfig):
    """The language model, which must be a plain Llama whatever it calls its architecture."""

    architectures: Any = None
    model_type: Literal["llama"] = "llama"
    qk_layer_norms: Literal[False] = False


class Idefics3VisionConfig(BaseModel):
    """The image encoder. The defaults are transformers' own."""

    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Idefics3Config(BaseModel):
    """The fields of config.json that affect inference."""

    text_config: Idefics3TextConfig
    vision_config: Idefics3VisionConfig
    scale_factor: Size = 2  # this many patches along each side are merged into one token
    tie_word_embeddings: bool = False


class PreprocessorConfig(BaseModel):
    """How an image is scaled and normalised before it is encoded."""

    image_mean: list[float] = Field(min_length=_COLOUR_CHANNELS, max_length=_COLOUR_CHANNELS)
    image_std: list[Positive] = Field(min_length=_COLOUR_CHANNELS, max_length=_COLOUR_CHANNELS)
    size: dict[Literal["longest_edge"], Size] = Field(min_length=1)


def plan(folder: Path) -> ConversionPlan:
    """The plan for the language model: a Llama's, whose tensors lie one level deeper in the checkpoint."""
    config = Idefics3Config.model_validate(read_config(folder))
    text_config = config.text_config.model_copy(update={"tie_word_embeddings": config.tie_word_embeddings})
    llama_plan = llama.plan_for(text_config)
    weights = {}
    for name, weight in llama_plan.weights.items():
        source = weight.source.replace("model.", f"{_TEXT_MODEL}.", 1)
        weights[name] = replace(weight, source=source)
    unused = rf"{llama_plan.unused}|model\.(vision_model|connector)\..*"
    return replace(llama_plan, weights=weights, unused=unused)


def projector_plan(folder: Path) -> ConversionPlan:
    """The plan for the projector: the image encoder, and the connector from it to the language model."""
    config = Idefics3Config.model_validate(read_config(folder))
    preprocessor = PreprocessorConfig.model_validate(read_json_or_empty(folder / PREPROCESSOR))
    vision = config.vision_config
    metadata: Metadata = {
        "general.type": "mmproj",
        "clip.projector_type": "idefics3",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.vision.projection_dim": config.text_config.hidden_size,
        "clip.vision.image_size": vision.image_size,
        "clip.vision.preproc_image_size": preprocessor.size["longest_edge"],
        "clip.vision.patch_size": vision.patch_size,
        "clip.vision.embedding_length": vision.hidden_size,
        "clip.vision.feed_forward_length": vision.intermediate_size,
        "clip.vision.block_count": vision.num_hidden_layers,
        "clip.vision.attention.head_count": vision.num_attention_heads,
        "clip.vision.attention.layer_norm_epsilon": vision.layer_norm_eps,
        "clip.vision.image_mean": preprocessor.image_mean,
        "clip.vision.image_std": preprocessor.image_std,
        "clip.vision.projector.scale_factor": config.scale_factor,
    }
    return ConversionPlan(
        architecture="clip",
        vocab_size=0,
        metadata=metadata,
        weights=_projector_weights(config),
        unused=r"model\.text_model\..*|lm_head\.weight",
    )


def _projector_weights(config: Idefics3Config) -> dict[str, Weight]:
    """The source of each tensor of the projector, by its GGUF name."""
    vision = config.vision_config
    width = vision.hidden_size
    ffn_width = vision.intermediate_size
    patches = (vision.image_size // vision.patch_size) ** 2
    connector_shape = (config.text_config.hidden_size, width * config.scale_factor**2)
    kernel_shape = (width, _COLOUR_CHANNELS, vision.patch_size, vision.patch_size)

    embeddings = f"{_VISION_MODEL}.embeddings"
    weights = {
        "mm.model.fc.weight": Weight("model.connector.modality_projection.proj.weight", connector_shape),
        "v.position_embd.weight": Weight(
            f"{embeddings}.position_embedding.weight", (patches, width), full_precision=True
        ),
    }
    weights |= weight_and_bias("v.post_ln", f"{_VISION_MODEL}.post_layernorm", (width,))
    weights |= weight_and_bias("v.patch_embd", f"{embeddings}.patch_embedding", kernel_shape, full_precision=True)
    for layer in range(vision.num_hidden_layers):
        block = f"v.blk.{layer}"
        source = f"{_VISION_MODEL}.encoder.layers.{layer}"
        weights |= weight_and_bias(f"{block}.ln1", f"{source}.layer_norm1", (width,))
        weights |= weight_and_bias(f"{block}.ln2", f"{source}.layer_norm2", (width,))
        weights |= weight_and_bias(f"{block}.attn_q", f"{source}.self_attn.q_proj", (width, width))
        weights |= weight_and_bias(f"{block}.attn_k", f"{source}.self_attn.k_proj", (width, width))
        weights |= weight_and_bias(f"{block}.attn_v", f"{source}.self_attn.v_proj", (width, width))
        weights |= weight_and_bias(f"{block}.attn_out", f"{source}.self_attn.out_proj", (width, width))
        weights |= weight_and_bias(f"{block}.ffn_up", f"{source}.mlp.fc1", (ffn_width, width))
        weights |= weight_and_bias(f"{block}.ffn_down", f"{source}.mlp.fc2", (width, ffn_width))
    return weights
