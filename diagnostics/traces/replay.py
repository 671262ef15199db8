"""Running a recorded request again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenglass.configs import forms
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Backend, InputError, Listener, Reply, Request, Settings, ignore
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.worker.handles import jobs


def recorded_settings(engine: Backend, recording: Recording, model: str | None, *, same_file: bool) -> Settings:
    """The settings of a reply, with everything that was left to `auto` fixed at what it obtained."""
    loaded, prompt = recording.loaded, recording.prompt
    if recording.remote:
        raise InputError("that reply came from an endpoint, which cannot be replayed: use `doctor --url`")
    if not loaded or not prompt or not prompt.ids:
        raise InputError(f"that request never reached the model: {recording.error}")
    settings = recording.request.settings.changed(model=model or loaded.source, seed=prompt.seed)
    settings = settings.changed({name: getattr(loaded, name) for name in ("context", "threads", "batch", "ubatch")})
    # A cache that was loaded from disk brings the calls that made it, and those may have needed a larger context.
    furthest = max((step.start + len(step.tokens) for step in prompt.history), default=0)
    if loaded.context and furthest > loaded.context:
        settings = settings.changed(context=furthest)
    if loaded.offload and settings.gpu_layers == "auto":
        settings = settings.changed(gpu_layers=loaded.offload.layers)
    if same_file and engine.call(jobs.header, settings).fingerprint != loaded.fingerprint:
        raise InputError(f"{settings.model} is not the file that gave this reply: give that one with -m")
    for each, known in zip(settings.lora if same_file else (), loaded.adapters, strict=False):
        if read_header(Path(file := forms.adapter(each)[0])).fingerprint != known:
            raise InputError(f"the adapter {file} has changed since it gave this reply")
    engine.show([*recording.request.images, *recording.earlier_images])
    if prompt.projector and Path(prompt.projector).exists():  # otherwise it is looked for beside the model
        settings = settings.changed(mmproj=prompt.projector)
        if same_file and read_header(Path(prompt.projector)).fingerprint != prompt.projector_fingerprint:
            raise InputError(f"the projector {prompt.projector} has changed since it gave this reply")
    return settings


@dataclass
class Replayed:
    identical: bool
    first_difference: int | None  # index in the reply
    recorded: list[int]
    replayed: list[int]
    text: str
    changed: list[str]  # what is not as it was


def replay(
    engine: Backend, recording: Recording, changes: dict[str, Any] | None = None, listener: Listener = ignore
) -> Replayed:
    """The same tokens, settings and seed, on a context rebuilt by the calls that it had served."""
    changes = dict(changes or {})
    settings = recorded_settings(engine, recording, changes.pop("model", None), same_file=False).changed(changes)
    prompt, before, reply = recording.prompt, recording.ids or [], Reply()
    assert prompt and recording.loaded
    request = Request([], settings.changed(max_tokens=len(before)), prefix_ids=prompt.prefix_ids, prompt_ids=prompt.ids)
    request.boundaries = prompt.boundaries
    request.moves = recording.moves
    request.history = prompt.history if settings.reuse_context else []
    request.cached = (prompt.cached or 0) if settings.reuse_context else 0
    for event in engine.generate(request):
        reply.add(event)
        listener(event)
    after = reply.ids or []
    first = None if before == after else shared(before, after)
    names = {
        "fingerprint": "the model file",
        "adapters": "the adapters",
        "build": "the build",
        "flash_attn": "flash attention",
    }
    changed = [n for key, n in names.items() if getattr(recording.loaded, key) != getattr(reply.loaded, key, None)]
    changed += ["the projector"] * bool(
        reply.prompt and reply.prompt.projector_fingerprint != prompt.projector_fingerprint
    )
    return Replayed(first is None, first, before, after, reply.text, changed)
