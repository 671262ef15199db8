"""Where what was obtained is not what was asked for."""

from collections.abc import Iterator

from tokenglass.configs import Settings
from tokenglass.configs.schema import adapted, stretch
from tokenglass.engine.events import Loaded
from tokenglass.engine.worker.sequence import Sequence

_OWN_YARN = "auto", "yarn"
_OUR_KEYS = ("general.sampling.", "tokenizer.chat_template")  # Tokenglass reads these itself


def differences(sequence: Sequence, settings: Settings, loaded: Loaded) -> Iterator[str]:
    if settings.url:
        yield "url has no effect on an Engine, which runs a local model; `connect` gives an endpoint."
    if loaded.offload and loaded.offload.note:
        yield loaded.offload.note
    if settings.context and settings.context != sequence.size:
        yield f"llama.cpp rounded the context from {settings.context} to {sequence.size}."
    if (settings.context or 0) > (trained := sequence.model.trained_context) * stretch(settings) > 0:
        scaled = f", and is stretched {stretch(settings):g} times" * (stretch(settings) != 1)
        yield f"The model was trained on {trained} tokens{scaled}; replies may degrade beyond that."
    if settings.rope_scaling == "none" and (settings.rope_scale or settings.rope_freq_scale):
        yield "--rope-scale and --rope-freq-scale have no effect with --rope-scaling none."
    if settings.batch and settings.batch != sequence.batch:
        yield f"The batch is {sequence.batch}, not {settings.batch}: it cannot exceed the context."
    if settings.ubatch and settings.ubatch != sequence.ubatch:
        yield f"The micro-batch is {sequence.ubatch}, not {settings.ubatch}: it cannot exceed the batch."
    if settings.flash_attn == "on" and not sequence.flash_attn:
        yield "Flash attention was requested, but llama.cpp turned it off for this model."
    model = sequence.model
    if unused := [key for key in model.unused_overrides if not key.startswith(_OUR_KEYS)]:
        yield f"--override-kv has no effect on what llama.cpp never reads: {', '.join(unused)}."
    yarn = (
        settings.rope_scaling == "yarn" or (settings.rope_scaling, model.header.get("rope.scaling.type")) == _OWN_YARN
    )
    extrapolates = yarn if settings.yarn_ext_factor in (None, -1) else bool(settings.yarn_ext_factor)
    if extrapolates and settings.yarn_attn_factor not in (None, -1):
        yield "--yarn-attn-factor has no effect: llama.cpp computes it from the scale unless --yarn-ext-factor is 0."
    if not extrapolates and (settings.yarn_orig_ctx or settings.yarn_beta_fast or settings.yarn_beta_slow):
        yield "--yarn-orig-ctx and the YaRN betas have no effect without --rope-scaling yarn."
    if model.unlocked:
        yield "--mlock could not lock the weights in memory: raise the limit with `ulimit -l`."
    if settings.swa_full and not model.window:
        yield "--swa-full has no effect: this model has no sliding window."
    if (roped := [name for name in adapted(settings) if name.startswith(("rope", "yarn"))]) and not model.roped:
        yield f"This model has no RoPE, so these have no effect: {', '.join(roped)}."
