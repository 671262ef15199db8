"""The table of checks, and the jobs that run one in the worker."""

from tokenglass.configs import Settings
from tokenglass.diagnostics.doctor.local import (
    backend,
    embedding,
    file,
    length,
    quality,
    sampler,
    state,
    template,
    tokenizer,
)
from tokenglass.diagnostics.doctor.local.exam import Check, Exam
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.worker.lab import Lab

_GROUPS = file, tokenizer, template, quality, length, state, backend, sampler, embedding
CHECKS: dict[str, Check] = {name: check for group in _GROUPS for name, check in group.CHECKS.items()}


def begin(lab: Lab, settings: Settings) -> list[str]:
    """Fetch the model, forget the last examination, and list the checks."""
    lab.memo.clear()
    if settings.model:
        resolve(settings.model, lab.progress)
    else:
        lab.header(settings)  # raises the usual message
    return list(CHECKS)


def run(lab: Lab, name: str, settings: Settings, quick: bool, tokenizer: str | None) -> Result:
    return CHECKS[name](Exam(lab, settings, quick, tokenizer))
