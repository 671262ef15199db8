"""How an Idefics3 checkpoint, such as SmolVLM, maps to two GGUF files: a Llama, and its SigLIP projector."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from tokenglass.engine.models.checkpoint import PREPROCESSOR, read_json
from tokenglass.engine.models.convert import llama
from tokenglass.engine.models.convert.plan import Layers, Metadata, Plan, Positive, Size, Weight

_TEXT, _VISION = "model.text_model.", "model.vision_model."


class Text(llama.Config):
    architectures: Any = None
    model_type: Literal["llama"] = "llama"
    qk_layer_norms: Literal[False] = False


class Vision(BaseModel):
    """The defaults are transformers' own."""

    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Config(BaseModel):
    text_config: Text
    vision_config: Vision
    scale_factor: Size = 2
    tie_word_embeddings: bool = False


class Preprocessor(BaseModel):
    image_mean: list[float] = Field(min_length=3, max_length=3)
    image_std: list[Positive] = Field(min_length=3, max_length=3)
    size: dict[Literal["longest_edge"], Size] = Field(min_length=1)


def plan(folder: Path) -> Plan:
    config = Config.model_validate(read_json(folder / "config.json"))
    text = llama.plan_for(config.text_config.model_copy(update={"tie_word_embeddings": config.tie_word_embeddings}))
    weights = {
        name: replace(each, source=each.source.replace("model.", _TEXT, 1)) for name, each in text.weights.items()
    }
    return replace(text, weights=weights, unused=rf"{text.unused}|model\.(vision_model|connector)\..*")


def projector(folder: Path) -> Plan:
    config = Config.model_validate(read_json(folder / "config.json"))
    vision, scaling = config.vision_config, Preprocessor.model_validate(read_json(folder / PREPROCESSOR))
    width, hidden, patch, output = (
        vision.hidden_size,
        vision.intermediate_size,
        vision.patch_size,
        config.text_config.hidden_size,
    )
    keys: Metadata = {
        "projection_dim": output,
        "image_size": vision.image_size,
        "preproc_image_size": scaling.size["longest_edge"],
        "patch_size": patch,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": vision.num_hidden_layers,
        "attention.head_count": vision.num_attention_heads,
        "attention.layer_norm_epsilon": vision.layer_norm_eps,
        "image_mean": scaling.image_mean,
        "image_std": scaling.image_std,
        "projector.scale_factor": config.scale_factor,
    }
    metadata: Metadata = {"general.type": "mmproj", "clip.projector_type": "idefics3"}
    metadata |= {
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        **{f"clip.vision.{k}": v for k, v in keys.items()},
    }
    layers: list[tuple[str, str, tuple[int, ...]]] = [("post_ln", "post_layernorm", (width,))]
    layers += [("patch_embd", "embeddings.patch_embedding", (width, 3, patch, patch))]
    block: list[tuple[str, str, tuple[int, ...]]] = [("ln1", "layer_norm1", (width,)), ("ln2", "layer_norm2", (width,))]
    block += [(f"attn_{name}", f"self_attn.{name}_proj", (width, width)) for name in ("q", "k", "v", "out")]
    block += [("ffn_up", "mlp.fc1", (hidden, width)), ("ffn_down", "mlp.fc2", (width, hidden))]
    for at in range(vision.num_hidden_layers):
        layers += [(f"blk.{at}.{name}", f"encoder.layers.{at}.{source}", shape) for name, source, shape in block]
    places, merged = (vision.image_size // patch) ** 2, width * config.scale_factor**2
    weights = {
        "mm.model.fc.weight": Weight("model.connector.modality_projection.proj.weight", (output, merged)),
        "v.position_embd.weight": Weight(f"{_VISION}embeddings.position_embedding.weight", (places, width), None, True),
    }
    for name, source, shape in layers:
        weights[f"v.{name}.weight"] = Weight(f"{_VISION}{source}.weight", shape, None, len(shape) > 2)
        weights[f"v.{name}.bias"] = Weight(f"{_VISION}{source}.bias", shape[:1])
    return Plan("clip", 0, metadata, weights, r"model\.text_model\..*|lm_head\.weight")
