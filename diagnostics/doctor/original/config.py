"""The GGUF's hyperparameters against config.json."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenglass.diagnostics.doctor.local.exam import Exam, Result
from tokenglass.diagnostics.doctor.original.source import Original
from tokenglass.engine.models.convert.llama import Rope, llama3_divisors

# Each key of the GGUF, with its names in config.json, and what llama.cpp takes without it (None: not judged).
Table = dict[str, tuple[str, int | None]]
_SIZES: Table = {
    "block_count": ("num_hidden_layers n_layer", None),
    "embedding_length": ("hidden_size n_embd", None),
    "feed_forward_length": ("intermediate_size n_inner", None),
    "attention.head_count": ("num_attention_heads n_head", None),
    "attention.head_count_kv": ("num_key_value_heads", None),
    "attention.key_length": ("head_dim", None),
    "attention.value_length": ("head_dim", None),
    "expert_count": ("num_local_experts num_experts", None),
}
_CONSTANTS: Table = {
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", None),
    "attention.layer_norm_epsilon": ("layer_norm_eps layer_norm_epsilon", None),
    "expert_used_count": ("num_experts_per_tok", None),
    "attn_logit_softcapping": ("attn_logit_softcapping", None),
    "final_logit_softcapping": ("final_logit_softcapping", 0),
    "logit_scale": ("logits_scaling logit_scale", None),
    "embedding_scale": ("embedding_multiplier", None),
    "residual_scale": ("residual_multiplier", None),
    "attention.scale": ("attention_multiplier", None),
    "attention.sliding_window": ("sliding_window", None),
}
Row = tuple[str, Any, str, Any]  # the GGUF's key and value, then the original's


def _table(original: Original, table: Table) -> Iterator[Row]:
    for key, (names, absent) in table.items():
        for name in [name for name in names.split() if original.number(name) is not None][:1]:
            yield key, original.header.get(key, absent), name, original.config[name]


def _rope_settings(original: Original) -> dict[str, Any]:
    given = original.config.get("rope_parameters") or original.config.get("rope_scaling")
    given = given if isinstance(given, dict) else {}
    return dict(given.get("full_attention") or given)


def _rope(original: Original) -> Iterator[Row]:
    get, rope = original.header.get, _rope_settings(original)
    if not (base := rope.get("rope_theta") or original.number("rope_theta", "rotary_emb_base")):
        return
    yield "rope.freq_base", get("rope.freq_base", 10000.0), "rope_theta", base
    width, heads = original.number("hidden_size"), original.number("num_attention_heads")
    if original.known and width and heads:
        share = rope.get("partial_rotary_factor") or original.number("partial_rotary_factor") or 1
        head = original.number("head_dim") or width // heads
        yield "rope.dimension_count", get("rope.dimension_count"), "rotated part of a head", int(head * share)
    kind, factor = rope.get("rope_type") or rope.get("type"), get("rope.scaling.factor", get("rope.scale_linear")) or 1
    ours = get("rope.scaling.type", "linear")
    key = "rope.scale_linear" if get("rope.scale_linear") and not get("rope.scaling.factor") else "rope.scaling.factor"
    if kind in ("linear", "yarn"):
        yield key, factor if ours != "none" else 1, "scaling factor", rope.get("factor")
        yield "rope.scaling.type", ours, "rope_type", kind
        trained = "original_max_position_embeddings"
        yield (
            "rope.scaling.original_context_length",
            get("rope.scaling.original_context_length"),
            trained,
            rope.get(trained),
        )
    elif kind in (None, "default", "llama3"):
        yield key, factor if ours != "none" else 1, "scaling factor", 1
        yield "rope.scaling.attn_factor", get("rope.scaling.attn_factor"), "attention factor", 1


def _tables(exam: Exam, original: Original) -> str | None:
    """Llama 3's scaling is a tensor in a GGUF, and so are Phi-3's."""
    rope, tensors = _rope_settings(original), {each.name: each for each in exam.header.tensors}
    for reach in ("long", "short") if original.known else ():
        if isinstance(factors := rope.get(f"{reach}_factor"), list):
            held = tensors.get(name := f"rope_factors_{reach}.weight")
            if not held or held.shape[0] != len(factors) or not np.allclose(exam.lab.weights(held).rows([0]), factors):
                return f"{name} is {'not' if held else 'missing, which holds'} the original's {reach}_factor"
    if (kind := rope.get("rope_type") or rope.get("type")) != "llama3":
        stray = original.known and kind in (None, "default", "linear", "yarn") and tensors.get("rope_freqs.weight")
        scales = stray and not np.allclose(exam.lab.weights(stray).rows([0]), 1)
        return "rope_freqs.weight scales RoPE, and the original has no such scaling" if scales else None
    if not (tensor := tensors.get("rope_freqs.weight")):
        return "rope_freqs.weight is missing, which holds the original's llama3 RoPE scaling"
    settings = Rope.model_validate({key: value for key, value in rope.items() if key in Rope.model_fields})
    wanted = llama3_divisors(settings, settings.rope_theta or original.number("rope_theta") or 1e4, 2 * tensor.shape[0])
    same = np.allclose(exam.lab.weights(tensor).rows([0]), wanted, rtol=1e-3)
    return None if same else "rope_freqs.weight is not the original's llama3 RoPE scaling"


def _differs(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return not math.isclose(ours, theirs, rel_tol=1e-4)
    return isinstance(ours, str) and isinstance(theirs, str) and ours != theirs


def config(exam: Exam, original: Original) -> Result:
    # Other converters count and size things in their own ways, and a wrong size does not load anyway.
    rows = [*_table(original, _SIZES if original.known else {}), *_table(original, _CONSTANTS), *_rope(original)]
    if original.config.get("use_sliding_window") is False:
        rows = [row for row in rows if row[0] != "attention.sliding_window"]
    lengths = list(_table(original, {"context_length": ("max_position_embeddings n_positions", None)}))
    lengths = [(*row[:3], row[3] - original.offset) for row in lengths]
    rows = [(f"{exam.header.architecture}.{row[0]}", *row[1:]) for row in rows + lengths if None not in row]
    wrong = [row for row in rows if _differs(row[1], row[3])]
    said = [
        f"{key} is {_shown(ours)}, and the original's {name} is {_shown(theirs)}" for key, ours, name, theirs in wrong
    ]
    said += filter(None, [table := _tables(exam, original)])
    keys = {key: {"gguf": _shown(ours), "original": _shown(theirs)} for key, ours, _, theirs in wrong}
    evidence = {"compared": len(rows), "keys": keys}
    if not said:
        return Result("pass", f"All {len(rows)} hyperparameters equal those in config.json.", evidence)
    if not table and all(key.endswith(".context_length") for key in keys):
        return Result("warn", f"{said[0]}.", evidence, "This changes no logit, but the length that is offered.")
    if not original.known:
        advice = "This family's converter may derive it on purpose; original.layers shows whether it matters."
        return Result("warn", f"{'; '.join(said)}.", evidence, advice)
    kinds = {int: "int", float: "float", str: "str"}
    fixes = [f"--override-kv {key}={kinds[type(ours)]}:{_shown(theirs)}" for key, ours, _, theirs in wrong[:2]]
    advice = f"Convert the model again{'; until then, use ' * bool(fixes)}{' '.join(fixes)}."
    return Result("fail", f"{'; '.join(said)}.", evidence, advice)


def _shown(value: Any) -> str:
    return (
        f"{value:.0f}"
        if isinstance(value, float) and value.is_integer()
        else f"{value:.6g}"
        if type(value) is float
        else str(value)
    )
