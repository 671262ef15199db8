"""The settings that a conversation brings back when it is resumed.

They come from the details of its latest reply (see `Entry.take`). Sampling always comes back. What only suits one model
comes back if the model is the same. What the user gives for this run, such as a flag, wins over both.
"""

import os
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings, forms
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, MODEL_BOUND, named

# The origins that give way to a conversation's own value.
_OVERRULED = (Origin.DEFAULT, Origin.USER_FILE, Origin.SET_COMMAND, Origin.CONVERSATION)
_IMAGE_SIZES = ("image_min_tokens", "image_max_tokens")  # with other values, every image would be encoded again
_REASONING = ("thinking", "reasoning_effort", "reasoning_budget", "chat_template_kwargs")
_CACHE = ("context", "cache_type_k", "cache_type_v")  # the types decide whether that context fits
_FOR_THE_SAME_MODEL = [name for name in (*_CACHE, *_REASONING, *MODEL_BOUND) if name != "model_draft"]


def carried_over(settings: Settings, details: dict[str, Any], local_model: str | None) -> Settings:
    """The settings with what the reply that has these `details` brings back.

    `local_model` is the conversation's model, or None if another one is chosen now.
    """
    earlier = details.get("settings", {})
    values = _sampling_values(details)
    if _is_same_model(settings, earlier, local_model):
        for name in _FOR_THE_SAME_MODEL:
            if name not in details.get("advised", ()) and _is_usable(name, earlier):
                values[name] = earlier[name]

    for name, value in values.items():
        if settings.comes_from(name, *_OVERRULED):
            with suppress(InputError):  # a stored value that is refused is left out
                settings = settings.taking({name: value}, Origin.CONVERSATION)
    return settings


def without_carried_over(settings: Settings, before: Settings) -> Settings:
    """The settings without what a conversation brought for its model. Those go back to their values `before` it."""
    for name in _FOR_THE_SAME_MODEL:
        if settings.comes_from(name, Origin.CONVERSATION):
            value = getattr(before, name) if name in before.origins else DEFAULT
            settings = settings.taking({name: value}, before.origin(name))
    return settings


def _sampling_values(details: dict[str, Any]) -> dict[str, Any]:
    """The reply's sampling and image sizes. What the user did not choose is DEFAULT, and so left to the model again."""
    earlier = details.get("settings", {})
    values = {}
    for name in named("Sampling", *_IMAGE_SIZES):
        if name not in earlier:
            continue
        if "chosen" in details and name not in _IMAGE_SIZES:
            was_chosen = name in details["chosen"]
        else:
            was_chosen = _differs_from_default(name, earlier[name])
        values[name] = earlier[name] if was_chosen else DEFAULT
    return values


def _differs_from_default(name: str, stored: Any) -> bool:
    if isinstance(stored, list):  # JSON has made a list of each tuple
        stored = tuple(stored)
    return bool(stored != SPECS[name].default)


def _is_same_model(settings: Settings, earlier: dict[str, Any], local_model: str | None) -> bool:
    """Whether the reply came from the model in use: the same server and name, or a local file of the same name."""
    if settings.url or earlier.get("url"):
        return settings.url == earlier.get("url") and settings.model in (None, earlier.get("model"))
    if local_model is None:
        return False
    return PurePath(local_model).name == PurePath(earlier.get("model") or "").name


def _is_usable(name: str, earlier: dict[str, Any]) -> bool:
    """Whether the setting was given, and any file that it names is still there."""
    if name not in earlier or not _differs_from_default(name, earlier[name]):
        return False
    if name == "lora":
        return all(os.path.isfile(forms.adapter(adapter)[0]) for adapter in earlier[name])
    if name in ("template", "mmproj"):
        return os.path.isfile(os.path.expanduser(earlier[name]))
    return True
