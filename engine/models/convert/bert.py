"""How a BERT checkpoint and its sentence-transformers modules map to GGUF."""

from pathlib import Path
from typing import Literal

from gguf import PoolingType
from pydantic import BaseModel

from tokenglass.engine.models.checkpoint import POOLING, read_json
from tokenglass.engine.models.convert.plan import Inexact, Layers, Metadata, Plan, Positive, Size, Weight

POOLING_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
POOLING_MODES |= {"mean_tokens": PoolingType.MEAN, "cls_token": PoolingType.CLS}


class Config(BaseModel):
    """The fields that affect inference, limited to the values that llama.cpp's "bert" graph reproduces."""

    architectures: list[Literal["BertModel"]] = []
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class SentenceConfig(BaseModel):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


def plan(folder: Path) -> Plan:
    config = Config.model_validate(read_json(folder / "config.json"))
    if config.hidden_size % config.num_attention_heads:
        raise Inexact("hidden_size is not a multiple of num_attention_heads")
    metadata: Metadata = {
        "bert.context_length": config.max_position_embeddings,
        "bert.embedding_length": config.hidden_size,
        "bert.feed_forward_length": config.intermediate_size,
        "bert.block_count": config.num_hidden_layers,
        "bert.attention.head_count": config.num_attention_heads,
        "bert.attention.layer_norm_epsilon": config.layer_norm_eps,
        "bert.attention.causal": False,
        "bert.pooling_type": _pooling(folder).value,
        "tokenizer.ggml.token_type_count": config.type_vocab_size,
    }
    sentence = SentenceConfig.model_validate(read_json(folder / "sentence_bert_config.json"))
    if sentence.max_seq_length:
        metadata["tokenglass.max_sequence_length"] = sentence.max_seq_length
    if sentence.do_lower_case and not read_json(folder / "tokenizer.json")["normalizer"]["lowercase"]:
        raise Inexact("it lower-cases text outside its tokenizer")
    return Plan("bert", config.vocab_size, metadata, _weights(config), r"pooler\..*|embeddings\.position_ids")


def _pooling(folder: Path) -> PoolingType:
    modules = read_json(folder / "modules.json", list)
    for module in modules:
        if (kind := module["type"].rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            raise Inexact(f"it has a {kind!r} module")
    if not modules and not (folder / POOLING).is_file():
        return PoolingType.MEAN  # what sentence-transformers gives a bare encoder
    config = read_json(folder / POOLING)
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if on and key.startswith("pooling_mode_")]
    if (mode := str(config.get("pooling_mode", "+".join(modes)))) not in POOLING_MODES:
        raise Inexact(f"{POOLING} asks for {mode!r} pooling, not mean, CLS or last token")
    return POOLING_MODES[mode]


def _weights(config: Config) -> dict[str, Weight]:
    width, hidden = config.hidden_size, config.intermediate_size
    weights = {"token_embd.weight": Weight("embeddings.word_embeddings.weight", (config.vocab_size, width))}
    for name, source, rows in (
        ("position_embd", "position_embeddings", config.max_position_embeddings),
        ("token_types", "token_type_embeddings", config.type_vocab_size),
    ):
        weights[f"{name}.weight"] = Weight(f"embeddings.{source}.weight", (rows, width), full_precision=True)

    def add_with_bias(name: str, source: str, shape: tuple[int, ...]) -> None:
        weights[f"{name}.weight"] = Weight(f"{source}.weight", shape)
        weights[f"{name}.bias"] = Weight(f"{source}.bias", shape[:1])

    add_with_bias("token_embd_norm", "embeddings.LayerNorm", (width,))
    for layer in range(config.num_hidden_layers):
        for name, source, shape in (
            ("attn_q", "attention.self.query", (width, width)),
            ("attn_k", "attention.self.key", (width, width)),
            ("attn_v", "attention.self.value", (width, width)),
            ("attn_output", "attention.output.dense", (width, width)),
            ("attn_output_norm", "attention.output.LayerNorm", (width,)),
            ("ffn_up", "intermediate.dense", (hidden, width)),
            ("ffn_down", "output.dense", (width, hidden)),
            ("layer_output_norm", "output.LayerNorm", (width,)),
        ):
            add_with_bias(f"blk.{layer}.{name}", f"encoder.layer.{layer}.{source}", shape)
    return weights
