"""Running a recorded request again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenglass.configs import forms
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Backend, InputError, Listener, Reply, Request, Settings, ignore
from tokenglass.engine.events import Loaded, Prompt
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.text.prefix import common_prefix_length
from tokenglass.engine.worker.handles import jobs

# The fields of `Loaded` whose change can explain a different reply, and what they are called.
_COMPARED = {
    "fingerprint": "the model file",
    "adapters": "the adapters",
    "build": "the build",
    "flash_attn": "flash attention",
}


def recorded_settings(engine: Backend, recording: Recording, model: str | None, *, same_file: bool) -> Settings:
    """The settings of a reply, with everything that was left to `auto` fixed at what it obtained.

    The engine is also given the reply's images. With `same_file`, a model, adapter or projector that is not the
    recorded one is an InputError.
    """
    loaded = recording.loaded
    prompt = recording.prompt
    if recording.remote:
        raise InputError("that reply came from an endpoint, which cannot be replayed: use `doctor --url`")
    if not loaded or not prompt or not prompt.ids:
        raise InputError(f"that request never reached the model: {recording.error}")
    settings = recording.request.settings.changed(model=model or loaded.source, seed=prompt.seed)
    settings = _with_obtained_values(settings, loaded, prompt).with_saved(applied=False)
    if same_file:
        _check_model_and_adapters(engine, settings, loaded)
    engine.add_images([*recording.request.images, *recording.earlier_images])
    if prompt.projector and Path(prompt.projector).exists():  # otherwise it is looked for beside the model
        settings = settings.changed(mmproj=prompt.projector)
        if same_file and _fingerprint(prompt.projector) != prompt.projector_fingerprint:
            raise InputError(f"the projector {prompt.projector} has changed since it gave this reply")
    return settings


def _with_obtained_values(settings: Settings, loaded: Loaded, prompt: Prompt) -> Settings:
    """The settings with the context, threads, batches and offload that the reply really had."""
    settings = settings.changed(
        context=loaded.context, threads=loaded.threads, batch=loaded.batch, ubatch=loaded.ubatch
    )
    # A cache that was loaded from disk brings the calls that made it, and those may have needed a larger context.
    furthest_position = max((step.start + len(step.tokens) for step in prompt.history), default=0)
    if loaded.context and furthest_position > loaded.context:
        settings = settings.changed(context=furthest_position)
    if loaded.offload and settings.gpu_layers == "auto":
        settings = settings.changed(gpu_layers=loaded.offload.layers)
        if prompt.projector_device == "CPU" and len(loaded.memory) > 1:  # devices were in use, and had no room for it
            settings = settings.changed(mmproj_offload=False)
    return settings


def _check_model_and_adapters(engine: Backend, settings: Settings, loaded: Loaded) -> None:
    """Raise InputError unless the files that the settings name are those that were loaded."""
    header = engine.call(jobs.header, settings)
    if header.fingerprint != loaded.fingerprint:
        raise InputError(f"{settings.model} is not the file that gave this reply: give that one with -m")
    for adapter, recorded_fingerprint in zip(settings.lora, loaded.adapters, strict=False):
        file, _ = forms.adapter(adapter)
        if _fingerprint(file) != recorded_fingerprint:
            raise InputError(f"the adapter {file} has changed since it gave this reply")


def _fingerprint(file: str) -> str:
    return read_header(Path(file)).fingerprint


@dataclass
class Replayed:
    """How a replay compares with the recorded reply."""

    identical: bool
    first_difference: int | None  # index in the reply
    recorded: list[int]
    replayed: list[int]
    text: str
    changed: list[str]  # what is not as it was


def replay(
    engine: Backend, recording: Recording, changes: dict[str, Any] | None = None, listener: Listener = ignore
) -> Replayed:
    """Run the same tokens, settings and seed, on a context rebuilt by the calls that it had served.

    `changes` are settings to use in place of the recorded ones.
    """
    changes = dict(changes or {})
    model = changes.pop("model", None)
    settings = recorded_settings(engine, recording, model, same_file=False).changed(changes)
    reply = Reply()
    for event in engine.generate(_repeated_request(recording, settings)):
        reply.add(event)
        listener(event)
    recorded_ids = recording.ids or []
    replayed_ids = reply.ids or []
    identical = recorded_ids == replayed_ids
    return Replayed(
        identical=identical,
        first_difference=None if identical else common_prefix_length(recorded_ids, replayed_ids),
        recorded=recorded_ids,
        replayed=replayed_ids,
        text=reply.text,
        changed=_what_changed(recording, reply),
    )


def _repeated_request(recording: Recording, settings: Settings) -> Request:
    """A request for the recorded prompt's tokens and a reply of the same length, after the same calls."""
    prompt = recording.prompt
    assert prompt
    settings = settings.changed(max_tokens=len(recording.ids or []))
    request = Request([], settings, prefix_ids=prompt.prefix_ids, prompt_ids=prompt.ids)
    request.boundaries = prompt.boundaries
    request.moves = recording.moves
    request.history = prompt.history if settings.reuse_context else []
    request.cached = (prompt.cached or 0) if settings.reuse_context else 0
    return request


def _what_changed(recording: Recording, reply: Reply) -> list[str]:
    """The names of the files and the parts of the runtime that differ between the recording and its replay."""
    assert recording.prompt
    changed = []
    for field, name in _COMPARED.items():
        if getattr(recording.loaded, field) != getattr(reply.loaded, field, None):
            changed.append(name)
    if reply.prompt and reply.prompt.projector_fingerprint != recording.prompt.projector_fingerprint:
        changed.append("the projector")
    return changed
