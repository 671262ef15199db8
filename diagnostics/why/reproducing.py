"""The command that gives a local reply again, on any machine that has the model."""

import json
import shlex
from pathlib import PurePath

from tokenglass.configs import SPECS
from tokenglass.configs.schema import named
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine.text.codec import to_openai


def command(recording: Recording) -> str:
    """A reply that depends on earlier requests or on images needs its trace."""
    request, prompt, loaded = recording.request, recording.prompt, recording.loaded
    assert prompt and loaded
    given = request.settings.model or loaded.source  # a path is private, and means nothing on another machine
    private = given.lower().endswith(".gguf") or given.startswith(("~", ".")) or PurePath(given).is_absolute()
    model = shlex.quote(PurePath(given).name if private else given)
    if prompt.history or prompt.prefix or request.images or not request.messages:
        return f"tokenglass trace replay {shlex.quote(PurePath(recording.trace or 'TRACE').name)} -m {model}"
    settings, words = request.settings.changed(seed=prompt.seed), list[str]()
    for name in named("Runtime", "Offload", "Sampling", "Prompt"):
        if (value := getattr(settings, name)) != (spec := SPECS[name]).default:
            values = value if isinstance(value, tuple) else [value]
            words += (
                [spec.as_flag(value)] if spec.switches else [w for each in values for w in (spec.flags[0], str(each))]
            )
    messages = json.dumps([to_openai(message, "reasoning_content") for message in request.messages])
    return f"printf %s {shlex.quote(messages)} | tokenglass run -m {model} {shlex.join(words)} --messages /dev/stdin"
