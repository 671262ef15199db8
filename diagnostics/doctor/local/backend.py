"""The user's offload, flash attention and cache types, each against the plain CPU reference."""

from bisect import bisect_left
from dataclasses import replace

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import CPU_ONLY, Divergence, Limits, expected_loss
from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine.events import Offload, Step
from tokenglass.engine.worker import offload as offloading


def against_reference(exam: Exam, settings: Settings) -> Divergence:
    """Small batches, one large batch and single tokens: backends have separate kernels for each."""
    first, second = (32, 96) if exam.quick else (96, 320)
    second = min(second, max(256, exam.settings.context or second + 16) - 16)
    tokens = exam.once("backend text", lambda: prose_tokens(exam.model.vocab, second + (6 if exam.quick else 16)))
    large = Step(first, tokens[first:second], 32)
    plan = [*forcing.steps(tokens, 32, 0, first), large, *forcing.steps(tokens, 1, second)]
    scores = exam.once("backend", lambda: forcing.score(exam.lab, exam.plain(), tokens, plan))
    return exam.once(settings, lambda: forcing.compare(scores, forcing.fresh(exam.lab, settings, plan)))


def _limits(exam: Exam, divergence: Divergence) -> Limits:
    """--quick measures no noise floor for a result that is within the least limits."""
    least = Limits.least()
    return least if exam.quick and not least.exceeded(divergence) else forcing.limits(exam.lab, exam.reference)


def _obtained(exam: Exam) -> tuple[Offload, bool]:
    """The user's offload, and whether flash attention is on."""

    def find() -> tuple[Offload, bool]:
        with exam.lab.sequence(exam.settings) as sequence:
            return offloading.obtained(sequence.model, exam.settings), sequence.flash_attn

    return exam.once("obtained", find)


def loads(exam: Exam) -> Result:
    placed, flash = _obtained(exam)
    evidence = {"layers": placed.layers, "total": placed.total, "devices": placed.spans(), "flash_attn": flash}
    if placed.note:
        return Result("warn", placed.note, evidence, "`tokenglass devices` says what this build can use.")
    where = ", ".join(f"{span} on {device}" for device, span in placed.spans().items())
    return Result("pass", f"The settings load, with layers {where}.", evidence)


def offload(exam: Exam) -> Result:
    placed = _obtained(exam)[0]
    if not exam.lab.model(exam.settings).devices:
        return Result("skip", "No GPU or RPC device is in use.")
    devices = exam.reference.changed({name: getattr(exam.settings, name) for name in CPU_ONLY})
    divergence = against_reference(exam, devices.changed(gpu_layers=placed.layers))
    limits = _limits(exam, divergence)
    evidence = {"devices": placed.spans(), **divergence.evidence(), **limits.evidence()}
    if not limits.exceeded(divergence):
        return Result("pass", f"{placed.layers} offloaded layers agree with the CPU ({divergence}).", evidence)

    def wrong(layers: int) -> bool:
        exam.lab.progress(f"Bisecting: {layers} layers offloaded")
        return limits.exceeded(against_reference(exam, devices.changed(gpu_layers=layers)))

    least = bisect_left(range(placed.layers), True, key=wrong)  # layers are offloaded from the last one back
    if least == 0:
        summary = f"Work on the device differs from the CPU, even with no layer offloaded ({divergence})."
        return Result("fail", summary, evidence, "Avoid it with --device none.")
    layer = placed.total - least
    summary = f"Offload differs from the CPU ({divergence}) once layer {layer} is on a device."
    return Result("fail", summary, {"first_layer": layer, **evidence}, f"Avoid it with -ngl {least - 1}.")


def _unquantised(exam: Exam) -> Settings:
    layers = _obtained(exam)[0].layers
    return exam.settings.changed(cache_type_k="f16", cache_type_v="f16", gpu_layers=layers)


def flash_attention(exam: Exam) -> Result:
    if not _obtained(exam)[1]:
        return Result("skip", "Flash attention is off.")
    limits = _limits(exam, divergence := against_reference(exam, _unquantised(exam)))
    evidence = divergence.evidence() | limits.evidence()
    if not limits.exceeded(divergence):
        return Result("pass", f"Flash attention agrees with the reference ({divergence}).", evidence)
    if limits.exceeded(against_reference(exam, _unquantised(exam).changed(flash_attn="off"))):
        return Result("skip", "These settings differ from the reference without flash attention too.", evidence)
    return Result("fail", f"Flash attention differs from the reference ({divergence}).", evidence, "Use -fa off.")


def cache(exam: Exam) -> Result:
    settings = exam.settings
    if settings.cache_type_k == settings.cache_type_v == "f16":
        return Result("skip", "The cache is f16, as in the reference.")
    limits = forcing.limits(exam.lab, exam.reference)
    if limits.exceeded(against_reference(exam, _unquantised(exam))):
        return Result("skip", "These settings differ from the reference with an f16 cache too.")
    divergence = against_reference(exam, settings)
    evidence = divergence.evidence() | limits.evidence()
    name = f"A {settings.cache_type_k}/{settings.cache_type_v} cache"
    if not replace(limits, token=limits.token * 2).exceeded(divergence):
        return Result("pass", f"{name} is within the noise ({divergence}).", evidence)
    summary = f"{name} changes the likeliest token at {1 - divergence.agreement:.0%} of positions ({divergence})."
    if divergence.mean < expected_loss(settings):
        return Result("warn", summary, evidence, "That loss is the price of the smaller cache; f16 avoids it.")
    return Result("fail", summary, evidence, "That is more than rounding should cost. Use -ctk f16 -ctv f16.")


CHECKS = group("backend", loads, offload, flash_attention, cache)
