"""Settings from files: defaults < the model's advice < the user's file < a preset < --config < flags."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenglass.configs import paths
from tokenglass.configs.errors import InputError
from tokenglass.configs.files import MIB, read_text, write_text
from tokenglass.configs.origins import Origin, preset_label
from tokenglass.configs.schema import SPECS, Settings, find

Layer = tuple[str, dict[str, Any]]  # where some values come from, and the values

_BUNDLED = Path(__file__).parent / "presets"
_AX_NAMES = {"repetition_penalty": "repeat_penalty", "penalty_window": "repeat_last_n"}
_AX_SWITCHES = {  # each switch's setting, and the value that turns that stage off
    "enable_temperature": ("temperature", 1.0),
    "enable_top_k_sampling": ("top_k", 0),
    "enable_top_p_sampling": ("top_p", 1.0),
    "enable_repetition_penalty": ("repeat_penalty", 1.0),
}


def load(flags: Mapping[str, Any] | None = None, *, preset: str | None = None, config: Path | None = None) -> Settings:
    user = paths.settings_file()
    own = [(Origin.USER_FILE.value, read(user))] if user.exists() else []
    settings = Settings()
    for origin, values in own + layers([preset] if preset else [], [config] if config else []):
        settings = settings.taking(values, origin)
    return settings.taking(flags or {}, Origin.FLAG)


def layers(presets: Sequence[str], configs: Sequence[Path]) -> list[Layer]:
    """What each of these files sets, weakest first."""
    from_presets = [(preset_label(name), read(preset_file(name))) for name in presets if name]
    return from_presets + [(Origin.CONFIG_FILE, read(config)) for config in configs]


def parse_table(path: Path) -> dict[str, Any]:
    """The contents of a TOML file, or of a JSON file if it is named .json."""
    text, kind = read_text(path, MIB), "JSON" if path.suffix.lower() == ".json" else "TOML"
    try:
        table = json.loads(text) if kind == "JSON" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "; write a Windows path in single quotes" if kind == "TOML" and re.search(r'"\w:\\', text) else ""
        raise InputError(f"{path} is not valid {kind}: {error}{hint}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold one object of keys and values")
    return table


def read(path: Path) -> dict[str, Any]:
    """The checked values that a settings file sets."""
    table = parse_table(path)
    try:
        return {(spec := find(key)).name: spec.check(value) for key, value in _from_ax(table).items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _from_ax(table: dict[str, Any]) -> dict[str, Any]:
    """Translate the keys of ax-llm's post_config.json. Other keys pass through."""
    values = {_AX_NAMES.get(key, key): value for key, value in table.items() if key not in _AX_SWITCHES}
    for switch, (name, off) in _AX_SWITCHES.items():
        if not isinstance(table.get(switch, True), bool):
            raise InputError(f"{switch} must be true or false")
        if table.get(switch) is False:
            values[name] = off
    if table.keys() & _AX_SWITCHES:
        values.setdefault("min_p", 0.0)  # those boards have no such stage
    if table.get("enable_top_k_sampling") is False and table.get("enable_top_p_sampling") is False:
        values["temperature"] = 0.0  # with neither sampler on, they take the likeliest token
    return values


def presets() -> dict[str, Path]:
    """Bundled presets and the user's own, which win on a shared name."""
    return {file.stem: file for folder in (_BUNDLED, paths.presets_dir()) for file in sorted(folder.glob("*.toml"))}


def preset_file(name: str) -> Path:
    if name not in (known := presets()):
        raise InputError(f"unknown preset {name!r}; there are {', '.join(known)}")
    return known[name]


def save_default(settings: Settings) -> Path:
    """Write the values that differ from the built-in defaults to the user's file, and sampling that was chosen."""
    chosen = settings.origins.keys() & settings.values("Sampling")  # even at its default, it overrules a model's advice
    values = {n: value for n, value in settings.values().items() if value != SPECS[n].default or n in chosen}
    return _save(paths.settings_file(), values)


def save_preset(name: str, settings: Settings) -> Path:
    """Write all the sampling and prompt settings, and the others that were chosen. A preset names no model."""
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise InputError(f"a preset's name is letters, digits, - and _, not {name!r}")
    others = settings.values("Runtime", "Offload", "Recording", "Interface")
    chosen = {key: value for key, value in others.items() if not settings.comes_from(key, Origin.DEFAULT)}
    return _save(paths.presets_dir() / f"{name}.toml", settings.values("Sampling", "Prompt") | chosen)


def _save(path: Path, values: dict[str, Any]) -> Path:
    import tomli_w

    text = tomli_w.dumps({name: value for name, value in values.items() if value is not None})
    write_text(path, text, make_folder=True)
    return path
