"""The table of checks, and the jobs that run one in the worker."""

from importlib import import_module

from tokenglass.configs import Settings
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.worker.lab import Lab

_MODULES = "file", "tokenizer", "template", "quality", "length", "state", "backend", "sampler", "embedding"
CHECKS = {name: check for each in _MODULES for name, check in import_module(f"{__package__}.{each}").CHECKS.items()}


def begin(lab: Lab, settings: Settings) -> list[str]:
    """Fetch the model, forget the last examination, and list the checks."""
    lab.memo.clear()
    if settings.model:
        resolve(settings.model, lab.progress)
    else:
        lab.header(settings)  # raises the usual message
    return list(CHECKS)


def run(lab: Lab, name: str, settings: Settings, quick: bool, tokenizer: str | None) -> Result:
    result: Result = CHECKS[name](Exam(lab, settings, quick, tokenizer))
    return result
