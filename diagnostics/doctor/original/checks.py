"""The `original` group, and the jobs that run it in the worker."""

from collections.abc import Callable

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.diagnostics.doctor.local.exam import Exam, Inconclusive, Result
from tokenglass.diagnostics.doctor.original import running
from tokenglass.diagnostics.doctor.original.config import config
from tokenglass.diagnostics.doctor.original.source import Original
from tokenglass.diagnostics.doctor.original.template import template
from tokenglass.diagnostics.doctor.original.tensors import require_same_model, tensors
from tokenglass.diagnostics.doctor.original.text import special_tokens, tokenizer
from tokenglass.diagnostics.tokens.texts import AWKWARD, prose_tokens
from tokenglass.engine.models.convert import upstream
from tokenglass.engine.models.sources import original as sources
from tokenglass.engine.worker.lab import Lab

_BLAME = "If the checks before it pass, the file is the original's and llama.cpp computes it wrongly: report that."


def opened(lab: Lab, settings: Settings, spec: str) -> Original:
    """Download it if need be, and refuse a different model."""
    if (key := ("original", spec, lab.identity(settings))) not in lab.memo:
        original = Original(spec, sources.fetch(spec, lab.progress), lab.header(settings))
        require_same_model(lab, original)
        lab.memo[key] = original
    found: Original = lab.memo[key]
    return found


def _comparison(exam: Exam, original: Original) -> running.Comparison:
    if not exam.model.generates:
        raise Inconclusive("The model is an encoder: it has no logits to compare.")
    if not upstream.installed():
        raise Inconclusive(f"It {running.INSTALL}.")

    def compare() -> running.Comparison:
        vocab, frame = exam.model.vocab, exam.answering("Write some prose, and then some code.") or []
        prose = prose_tokens(vocab, 96 if exam.quick else 208)[bool(frame) and vocab.add_bos :]
        ids = exam.ids or [*frame, *prose, *vocab.encode("\n\n" + AWKWARD["indented code"])]
        ids = ids[: min(running.MOST_TOKENS, exam.model.trained_context or running.MOST_TOKENS)]
        # An adapter is no part of the conversion.
        settings = exam.reference.changed(context=len(ids) + 1, batch=None, ubatch=None, lora=())
        return running.compare(exam.lab, settings, original, ids)

    return exam.once(("comparison", original.name), compare)


def layers(exam: Exam, original: Original) -> Result:
    found = _comparison(exam, original)
    if not found.errors:
        return Result("skip", "This architecture's graph does not show one row per token after each layer.")
    evidence = {"error_by_layer": [*map(figure, found.errors)], "expected_by_layer": [*map(figure, found.expected)]}
    if (layer := found.layer) is None:
        return Result(
            "pass", f"Each of {len(found.errors)} layers does what the original's does with its input.", evidence
        )
    if layer == len(found.errors):
        summary = "Every layer agrees with the original, and the output head does not: its norm, weights or scale."
    else:
        errors = f"{found.errors[layer]:.0%} of its update, where quantisation explains {found.expected[layer]:.1%}"
        what = f"Layer {layer}" + ", with the embedding before it," * (not layer)
        summary = f"{what} is the first to depart from the original, from position {found.position}: by {errors}."
    facts = {"first_layer": layer, "first_position": found.position, **evidence}
    if original.known or found.diverges:
        return Result("fail", summary, facts, _BLAME)
    return Result(
        "warn", summary, facts, "The logits agree, so the two may only divide this family's layers differently."
    )


def logits(exam: Exam, original: Original) -> Result:
    found, quant = _comparison(exam, original), exam.header.quantisation
    cost = f"{found.divergence}, the same top token at {found.divergence.agreement:.0%} of positions"
    if found.diverges:
        summary = f"The logits differ from the original's ({cost}), where {quant} explains {found.expected_kl:.2g}."
        return Result("fail", summary, found.evidence(), _BLAME)
    return Result("pass", f"Against the original, {quant} costs a {cost}.", found.evidence())


CHECKS: dict[str, Callable[[Exam, Original], Result]] = {
    f"original.{check.__name__}": check
    for check in (config, tokenizer, template, special_tokens, tensors, layers, logits)
}


def begin(lab: Lab, settings: Settings, spec: str) -> list[str]:
    try:
        lab.header(settings)
    except InputError:  # file.structure reports it
        return list(CHECKS)
    opened(lab, settings, spec)
    return list(CHECKS)


def run(lab: Lab, name: str, settings: Settings, quick: bool, spec: str, ids: list[int] | None) -> Result:
    return Exam(lab, settings, quick, ids=ids).attributed(
        lambda exam: CHECKS[name](exam, opened(lab, exam.settings, spec))
    )
