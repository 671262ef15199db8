"""The values that a shell offers for a flag. Where there are none, it offers files."""

import re
from collections.abc import Callable

from tokenglass.configs import loader
from tokenglass.configs.spec import Spec

_PLAIN_WORD = re.compile(r"[\w./:@+-]+")  # a shell evaluates what it is offered, and a file may have any name


def for_setting(spec: Spec) -> Callable[[], list[str]] | None:
    if spec.choices:
        return lambda: list(spec.choices)
    return models if spec.name in ("model", "model_draft") else None


def models() -> list[str]:
    """The installed models that have a name. One that has only a path is left to the shell."""
    from tokenglass.engine.models.sources import stores

    specs = [model.spec for model in stores.installed() if model.spec != str(model.path)]
    return [spec for spec in specs if _PLAIN_WORD.fullmatch(spec) and not spec.startswith("/")]


def presets() -> list[str]:
    return [name for name in loader.presets() if _PLAIN_WORD.fullmatch(name)]
