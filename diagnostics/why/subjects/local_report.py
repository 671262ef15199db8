"""The command that gives a local reply again, on any machine that has the model."""

import json
import shlex
from pathlib import PurePath

from tokenglass.configs import SPECS, Settings
from tokenglass.configs.schema import named
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.bug_report import needs_trace
from tokenglass.engine.text.codec import to_openai

_FILE_SETTINGS = ("lora", "template", "mmproj", "model_draft")


def command(recording: Recording) -> str:
    request = recording.request
    prompt = recording.prompt
    assert prompt and recording.loaded
    model = shlex.quote(_public_name(request.settings.model or recording.loaded.source))
    if needs_trace(recording):
        trace = PurePath(recording.trace or "TRACE").name
        return f"tokenglass trace replay {shlex.quote(trace)} -m {model}"
    flags = shlex.join(_flags(request.settings.changed(seed=prompt.seed)))
    messages = json.dumps([to_openai(message, "reasoning_content") for message in request.messages])
    return f"printf %s {shlex.quote(messages)} | tokenglass run -m {model} {flags} --messages /dev/stdin"


def _public_name(model: str) -> str:
    """A model's or a file's name without its folder, which is private and means nothing on another machine."""
    is_path = model.lower().endswith(".gguf") or model.startswith(("~", ".")) or PurePath(model).is_absolute()
    return PurePath(model).name if is_path else model


def _flags(settings: Settings) -> list[str]:
    """The words that give these settings, whatever the model's files recommend."""
    words = []
    for name in named("model_defaults", "Runtime", "Offload", "Sampling", "Prompt"):
        spec = SPECS[name]
        value = getattr(settings, name)
        overrides_the_model = name in settings.origins and spec.group == "Sampling" and value not in (None, ())
        if value == spec.default and not overrides_the_model:
            continue
        if spec.switches:
            words.append(spec.as_flag(value))
        else:
            for item in value if spec.repeatable else [value]:
                words += [spec.flags[0], _public_name(item) if name in _FILE_SETTINGS else str(item)]
    return words
