"""The notices that say where an open context is not what the settings asked for."""

from collections.abc import Iterator

from tokenglass.configs import Settings
from tokenglass.configs.schema import adapted, context_stretch
from tokenglass.engine.events import Loaded
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.sequence import Sequence

_KEYS_READ_BY_TOKENGLASS = ("general.sampling.", "tokenizer.chat_template")  # and not by llama.cpp
_UNSET = (None, -1)  # a YaRN factor that is left to llama.cpp


def unmet_settings(sequence: Sequence, settings: Settings, loaded: Loaded) -> Iterator[str]:
    """A sentence for each setting that was changed, had no effect, or goes beyond what the model was trained for."""
    model = sequence.model
    if settings.url:
        yield "url has no effect on an Engine, which runs a local model; `connect` gives an endpoint."
    if loaded.offload and loaded.offload.note:
        yield loaded.offload.note
    yield from _about_context_size(sequence, settings)
    yield from _about_batches(sequence, settings)
    if settings.flash_attn == "on" and not sequence.flash_attn:
        yield "Flash attention was requested, but llama.cpp turned it off for this model."
    unused_keys = [key for key in model.unused_overrides if not key.startswith(_KEYS_READ_BY_TOKENGLASS)]
    if unused_keys:
        yield f"--override-kv has no effect on what llama.cpp never reads: {', '.join(unused_keys)}."
    yield from _about_yarn(model, settings)
    if model.mlock_failed:
        yield "--mlock could not lock the weights in memory: raise the limit with `ulimit -l`."
    if settings.swa_full and not model.window:
        yield "--swa-full has no effect: this model has no sliding window."
    rope_settings = [name for name in adapted(settings) if name.startswith(("rope", "yarn"))]
    if rope_settings and not model.has_rope:
        yield f"This model has no RoPE, so these have no effect: {', '.join(rope_settings)}."


def _about_context_size(sequence: Sequence, settings: Settings) -> Iterator[str]:
    if settings.context and settings.context != sequence.size:
        yield f"llama.cpp rounded the context from {settings.context} to {sequence.size}."
    trained = sequence.model.trained_context
    factor = context_stretch(settings)
    if 0 < trained * factor < (settings.context or 0):
        stretched = "" if factor == 1 else f", and is stretched {factor:g} times"
        yield f"The model was trained on {trained} tokens{stretched}; replies may degrade beyond that."
    if settings.rope_scaling == "none" and (settings.rope_scale or settings.rope_freq_scale):
        yield "--rope-scale and --rope-freq-scale have no effect with --rope-scaling none."


def _about_batches(sequence: Sequence, settings: Settings) -> Iterator[str]:
    if settings.batch and settings.batch != sequence.batch:
        yield f"The batch is {sequence.batch}, not {settings.batch}: it cannot exceed the context."
    if settings.ubatch and settings.ubatch != sequence.ubatch:
        yield f"The micro-batch is {sequence.ubatch}, not {settings.ubatch}: it cannot exceed the batch."


def _about_yarn(model: Model, settings: Settings) -> Iterator[str]:
    if _yarn_extrapolates(model, settings):
        if settings.yarn_attn_factor not in _UNSET:
            yield (
                "--yarn-attn-factor has no effect: llama.cpp computes it from the scale unless --yarn-ext-factor is 0."
            )
    elif settings.yarn_orig_ctx or settings.yarn_beta_fast or settings.yarn_beta_slow:
        yield "--yarn-orig-ctx and the YaRN betas have no effect without --rope-scaling yarn."


def _yarn_extrapolates(model: Model, settings: Settings) -> bool:
    """Whether YaRN's extrapolation factor is other than 0. If it is not given, that depends on the kind of scaling."""
    if settings.yarn_ext_factor not in _UNSET:
        return bool(settings.yarn_ext_factor)
    if settings.rope_scaling == "auto":
        return bool(model.header.get("rope.scaling.type") == "yarn")
    return settings.rope_scaling == "yarn"
