"""What may be told of a reply without its text: numbers, and names from Tokenglass's own tables.

Nothing is masked here. A value is given only if its kind cannot hold the conversation, a path or a host, so a new field
stays out until it is added.
"""

import re
from typing import Any

from tokenglass.configs import SPECS, Settings
from tokenglass.configs.origins import MODEL_ORIGINS, Origin
from tokenglass.diagnostics.recording import Recording

LEFT_OUT = "(left out)"
_PLAIN = re.compile(r"[\w .,:;'=|()@+-]{1,400}", re.ASCII)  # a name or a version, and no path
_VERDICT_NAMES = ("verdict", "cause", "culprit", "setting", "flag", "reference", "blind_to")
_VERDICT_LISTS = ("symptom", "ruled_out", "not_tested")  # of names
_VERDICT_FIGURES = ("first_token", "first_position", "first_layer", "kl_limit", "kl_by_token", "error_by_layer")
_FIRST_UNSUCCESSFUL_STATUS = 300
_FAILURES = {"crashed": "the engine crashed", "internal": "Tokenglass itself failed"}


def plain(value: object) -> str | None:
    """A name or a version that came from a model file or a server, if it looks like one."""
    if value in (None, ""):
        return None
    text = str(value)
    return text if _PLAIN.fullmatch(text) else LEFT_OUT


def without_folder(name: str) -> str:
    """The last part of a model's name. Servers name a model by its path, on any system, or by its owner."""
    parts = re.split(r"[/\\]", name.rstrip("/\\"))
    return parts[-1]


def model_name(name: str) -> str | None:
    return plain(without_folder(name))


def error(recording: Recording) -> str:
    """How a reply failed, without the error's own words, which can quote the request."""
    if recording.status and recording.status >= _FIRST_UNSUCCESSFUL_STATUS:
        return f"the server answered {recording.status}; its words are left out"
    failure = _FAILURES.get(recording.failure or "", "it failed")
    return f"{failure}; the message is left out"


def setting(settings: Settings, name: str) -> object:
    """A setting's value, if that is its default, a number, a switch or one of its choices."""
    spec = SPECS[name]
    value = getattr(settings, name)
    holds_no_text = spec.type is bool or spec.bounds or spec.choices
    if holds_no_text or value == spec.default:
        return value
    return model_name(value) if name == "model" else LEFT_OUT


def origin(settings: Settings, name: str) -> str:
    """Where a setting came from, without the name of a preset, which is the user's own."""
    kind = Origin.of(settings.origin(name))
    if kind is Origin.PRESET:
        return "a preset"
    if kind is None or kind in MODEL_ORIGINS:
        return "the model"
    return kind.value


def verdict(explanation: dict[str, Any]) -> dict[str, Any]:
    """The keys of `why --json` that are not sentences about the reply, evidence or commands."""
    names = {key: plain(explanation.get(key)) for key in _VERDICT_NAMES}
    lists = {key: [plain(name) for name in explanation.get(key, [])] for key in _VERDICT_LISTS}
    figures = {key: explanation.get(key) for key in _VERDICT_FIGURES}
    environment = {key: plain(value) for key, value in explanation["environment"].items()}
    return {**names, **lists, **figures, "environment": environment}
