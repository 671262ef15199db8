"""What /show says: the values that are in force."""

from tokenglass.configs import SPECS, Settings, size
from tokenglass.configs.spec import Group
from tokenglass.engine.events import Loaded
from tokenglass.tui.setting_values import format_value, origin_note

_GROUPS: tuple[Group, ...] = ("Sampling", "Prompt", "Runtime", "Offload", "Recording")
_LOCAL_GROUPS = ("Runtime", "Offload")
_ALWAYS_SHOWN = (
    "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "cache_type_k", "cache_type_v", "draft",
)  # fmt: skip
_LONGEST_VALUE = 60  # characters


def settings_summary(settings: Settings, loaded: Loaded | None) -> str:
    """The model, and by group the main settings and every one that is not at its default."""
    rows = [_model_summary(loaded), loaded.source] if loaded else []
    obtained = _obtained(loaded) if loaded else {}
    for group in _GROUPS:
        is_for_server = bool(settings.url) and group in _LOCAL_GROUPS
        items = []
        for name, value in settings.values(group).items():
            is_shown = name in obtained or (name in _ALWAYS_SHOWN and not is_for_server)
            if is_shown or value != SPECS[name].default:
                text = obtained.get(name) or format_value(value)[:_LONGEST_VALUE]
                items.append(f"{name}={text}{origin_note(settings, name)}")
        if items:
            rows.append(f"{group}: {'  '.join(items)}")
    rows.append("The rest are at their defaults. /show NAME explains one, and F4 lists all.")
    return "\n".join(rows)


def _model_summary(loaded: Loaded) -> str:
    file_size = size(loaded.size) if loaded.size else None
    facts = [loaded.name, loaded.architecture, loaded.quantisation, file_size, loaded.build]
    return " · ".join(fact for fact in facts if fact)


def _obtained(loaded: Loaded) -> dict[str, str]:
    """The values that the engine came to, where a setting may leave that to it."""
    values = {}
    for name in ("context", "threads", "threads_batch", "batch", "ubatch"):
        if getattr(loaded, name):
            values[name] = str(getattr(loaded, name))
    if loaded.can_grow:
        values["context"] += f" (grows to {loaded.context_limit})"
    if loaded.flash_attn is not None:
        values["flash_attn"] = "on" if loaded.flash_attn else "off"
    if loaded.offload:
        values["gpu_layers"] = f"{loaded.offload.layers} of {loaded.offload.total}"
    return values
