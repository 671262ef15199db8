"""The settings that a conversation brings back when it is resumed."""

import os
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings, forms
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, MODEL_BOUND, named

# The origins that give way to a conversation's own value.
_OVERRULED = (Origin.DEFAULT, Origin.USER_FILE, Origin.SET_COMMAND, Origin.CONVERSATION)
_IMAGE_SIZES = ("image_min_tokens", "image_max_tokens")  # with others, every image would be encoded again
_REASONING = ("thinking", "reasoning_effort", "reasoning_budget", "chat_template_kwargs")
_CACHE = ("context", "cache_type_k", "cache_type_v")  # the types decide whether that context fits
_FOR_THE_SAME_MODEL = [name for name in (*_CACHE, *_REASONING, *MODEL_BOUND) if name != "model_draft"]


def carried_over(settings: Settings, reply: dict[str, Any], local_model: str | None) -> Settings:
    """`reply` is the details of the latest one. `local_model` is the conversation's, unless another is chosen now."""
    earlier = reply.get("settings", {})
    values = _sampling(reply)
    if _same_model(settings, earlier, local_model):
        for name in _FOR_THE_SAME_MODEL:
            if name not in reply.get("advised", ()) and _is_usable(name, earlier):
                values[name] = earlier[name]
    for name, value in values.items():
        if settings.comes_from(name, *_OVERRULED):
            with suppress(InputError):
                settings = settings.taking({name: value}, Origin.CONVERSATION)
    return settings


def left_behind(settings: Settings, before: Settings) -> Settings:
    """Without what a conversation brought for its model: those settings are as `before` it was opened."""
    for name in _FOR_THE_SAME_MODEL:
        if settings.comes_from(name, Origin.CONVERSATION):
            value = getattr(before, name) if name in before.origins else DEFAULT
            settings = settings.taking({name: value}, before.origin(name))
    return settings


def _sampling(reply: dict[str, Any]) -> dict[str, Any]:
    """What the reply did not choose is left to the model again."""
    earlier = reply.get("settings", {})
    values = {}
    for name in named("Sampling", *_IMAGE_SIZES):
        if name in earlier:
            listed = "chosen" in reply and name not in _IMAGE_SIZES
            chosen = name in reply["chosen"] if listed else _differs(name, earlier[name])
            values[name] = earlier[name] if chosen else DEFAULT
    return values


def _differs(name: str, value: Any) -> bool:
    """From the default. JSON has made a list of each tuple."""
    return bool((tuple(value) if isinstance(value, list) else value) != SPECS[name].default)


def _same_model(settings: Settings, earlier: dict[str, Any], local_model: str | None) -> bool:
    if settings.url or earlier.get("url"):
        return settings.url == earlier.get("url") and settings.model in (None, earlier.get("model"))
    return local_model is not None and PurePath(local_model).name == PurePath(earlier.get("model") or "").name


def _is_usable(name: str, earlier: dict[str, Any]) -> bool:
    """Whether the setting was given, and any file that it names is still there."""
    if name not in earlier or not _differs(name, earlier[name]):
        return False
    if name == "lora":
        return all(os.path.isfile(forms.adapter(each)[0]) for each in earlier[name])
    return name not in ("template", "mmproj") or os.path.isfile(os.path.expanduser(earlier[name]))
