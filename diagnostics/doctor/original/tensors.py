"""Every tensor against its source, and whether the two are the same model at all."""

import re
from collections import defaultdict
from dataclasses import replace
from statistics import median

from tokenglass.configs import InputError
from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.diagnostics.doctor.local.exam import Exam, Result
from tokenglass.diagnostics.doctor.original import rounding
from tokenglass.diagnostics.doctor.original.source import FORMS, Original, Pair
from tokenglass.engine.worker.lab import Lab

AGAIN = "Convert the model again from this checkpoint."
_MOST = 0.8  # of the tensors: a fault stays within some kinds of them, and another model differs in nearly all
_AS_IF = {
    ("paired", "as it is"): "was left in transformers' row order, unpermuted",
    ("as it is", "paired"): "was permuted, which this family must not be",
    ("plus one", "as it is"): "lacks the 1 that this family's norms have added",
}


def _readable(lab: Lab, original: Original) -> list[Pair]:
    return [pair for pair in original.pairs if lab.weights(pair.tensor).readable]


def _form(lab: Lab, pair: Pair) -> str | None:
    """How the source becomes this tensor, if it does in any usual way."""
    return next((form for form in FORMS if pair.fits(form) and not rounding.sampled(lab, pair, form).fault), None)


def require_same_model(lab: Lab, original: Original) -> None:
    refusal = f"{original.name} is a different model from {original.header.name}"
    blocks = {found[1] for tensor in original.header.tensors if (found := re.match(r"blk\.(\d+)\.", tensor.name))}
    widths = [tensor.shape[0] for tensor in original.header.tensors if tensor.name == "token_embd.weight"]
    if (width := original.number("hidden_size", "n_embd")) and widths and widths[0] != width and original.known:
        raise InputError(f"{refusal}: it is {width} wide, and the GGUF {widths[0]}")
    pairs, layers = _readable(lab, original), original.number("num_hidden_layers", "n_layer")
    depth = f"it has {layers} layers, and the GGUF {len(blocks)}" if layers and layers != len(blocks) else None
    if not pairs and original.known and depth:
        raise InputError(f"{refusal}: {depth}")
    if not pairs and original.known and original.sources.keys() - {each.name for each in original.header.tensors}:
        raise InputError(f"{refusal}: they have no tensor in common")
    groups = [[p for p in pairs if p.shape[0] > 1], [p for p in pairs if p.shape[0] == 1 and "norm" in p.kind]]
    matrices, norms = (group[:: max(1, len(group) // 23)] for group in groups)
    lab.progress("Comparing with the original")
    shares = [sum(not _form(lab, pair) for pair in group) / len(group) if group else 0 for group in (matrices, norms)]
    # Norms are never quantised, so they show even a light fine-tune. Equal norms leave only a rough requantisation.
    errors = [rounding.sampled(lab, pair, original.form(pair)).error for pair in matrices]
    drifted = shares[1] > _MOST and median(rounding.sampled(lab, p, original.form(p)).error for p in norms) < 0.2
    if drifted or (shares[0] > _MOST and (shares[1] > _MOST or median(errors) > 0.5)):
        kin = "their weights are unrelated" if not errors or median(errors) > 0.7 else _related(median(errors))
        raise InputError(f"{refusal}: {depth or kin}")


def _related(error: float) -> str:
    return f"nearly every tensor differs, by about {error:.0%}, as between a model and its fine-tune"


def _forms(lab: Lab, original: Original, pairs: list[Pair]) -> dict[str, str | None]:
    """For each kind of tensor. In a family that is not known, it is what most of the layers agree on."""
    if original.known:
        return {pair.kind: original.form(pair) for pair in pairs}
    seen = defaultdict(list)
    for pair in pairs:
        seen[pair.kind].append(_form(lab, pair))
    return {kind: max(filter(None, forms), key=forms.count, default=None) for kind, forms in seen.items()}


def _explained(lab: Lab, pair: Pair, form: str, others: list[Pair]) -> str | None:
    if found := _form(lab, pair):
        return _AS_IF.get((form, found), f"is the original's {found}, not {form}") if found != form else None
    for other in others:
        if other is not pair and other.shape == pair.shape and _form(lab, replace(other, tensor=pair.tensor)):
            return f"holds the weights of {other.tensor.name}"
    return None


def _missing(original: Original) -> list[str]:
    present, tied = {tensor.name for tensor in original.header.tensors}, original.config.get("tie_word_embeddings")
    absent = [name for name in original.sources if name not in present and not name.startswith(("cls", "rope"))]
    own_head = tied is False and original.sources.get("output.weight") is not original.sources.get("token_embd.weight")
    absent = [name for name in absent if re.sub("ffn_(gate|up)_exps", "ffn_gate_up_exps", name) not in present]
    return [name for name in absent if (name != "output.weight" or own_head) and "rot_embd" not in name]


def _stray(original: Original) -> list[str]:
    """Biases, which llama.cpp applies wherever it finds one."""
    names = [each.name for each in original.header.tensors if re.fullmatch(r"blk\..*\.bias", each.name)]
    return [name for name in names if name not in original.sources and not original.unmatched]


def tensors(exam: Exam, original: Original) -> Result:
    lab, faults, errors = exam.lab, dict[str, str](), defaultdict(list)
    forms = _forms(lab, original, pairs := _readable(lab, original))
    if not (pairs := [pair for pair in pairs if forms[pair.kind]]):
        return Result("skip", "None of the original's tensors can be read: it is quantised, or not in safetensors.")
    total, done = sum(pair.tensor.nbytes for pair in pairs), 0
    for pair in pairs:
        lab.progress("Comparing the tensors", done, total)
        verdict, done = rounding.whole(lab, pair, forms[pair.kind] or ""), done + pair.tensor.nbytes
        errors[pair.tensor.type].append(verdict.error)
        faults |= {pair.tensor.name: verdict.fault} if verdict.fault else {}
    wrong = [pair for pair in pairs if pair.tensor.name in faults]
    for pair in wrong[:8]:
        if not faults[pair.tensor.name].startswith("differs in"):
            faults[pair.tensor.name] = _explained(lab, pair, forms[pair.kind] or "", pairs) or faults[pair.tensor.name]
    faults |= dict.fromkeys(_missing(original) if original.known else (), "is missing from the GGUF")
    faults |= dict.fromkeys(_stray(original) if original.known else (), "is not in the original")

    compared = {pair.tensor.name for pair in pairs}
    left = [tensor.name for tensor in exam.header.tensors if tensor.name not in compared and "rope_" not in tensor.name]
    evidence = {"compared": len(pairs), "not_compared": left, "tensors": dict(list(faults.items())[:40])}
    evidence["median_error"] = {kind: figure(median(values)) for kind, values in errors.items()}
    if not faults:
        rest = f" {len(left)} more have no source that could be matched, such as {left[0]}." if left else ""
        return Result("pass", f"All {len(pairs)} tensors are within the error of their type.{rest}", evidence)
    summary = "; ".join(f"{name} {fault}" for name, fault in list(faults.items())[: 2 if len(faults) > 3 else 3])
    if len(faults) > 3:
        kinds = dict.fromkeys(re.sub(r"^blk\.\d+\.", "", name) for name in faults)
        summary += f". In all, {len(faults)} tensors differ: {', '.join(list(kinds)[:9])}"
    widespread = " If it is a merged LoRA of this checkpoint, or was quantised twice, that explains it."
    small = len(wrong) > 8 and all(faults[pair.tensor.name].startswith("differs by") for pair in wrong)
    return Result("fail", f"{summary}.", evidence, AGAIN + widespread * small)
