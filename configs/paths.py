"""Where Tokenglass keeps things: one folder under TOKENGLASS_HOME, otherwise the platform's usual places."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs


def _folder(usual: Callable[..., Path]) -> Path:
    home = os.environ.get("TOKENGLASS_HOME")
    return Path(home).expanduser().absolute() if home else usual("tokenglass", appauthor=False)


def settings_file() -> Path:
    return _folder(platformdirs.user_config_path) / "settings.toml"


def presets_dir() -> Path:
    return _folder(platformdirs.user_config_path) / "presets"


def conversations_file() -> Path:
    return _folder(platformdirs.user_data_path) / "conversations.db"


def traces_dir() -> Path:
    return _folder(platformdirs.user_state_path) / "traces"


def models_dir() -> Path:
    return _folder(platformdirs.user_cache_path) / "models"


def resuming_dir() -> Path:
    return _folder(platformdirs.user_cache_path) / "resuming"
