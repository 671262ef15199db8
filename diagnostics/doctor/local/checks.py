"""The table of checks, and the jobs that run one in the worker."""

from contextlib import suppress

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.schema import adapted
from tokenglass.diagnostics.compare.divergence import REFERENCE
from tokenglass.diagnostics.doctor.local import (
    backend,
    download,
    embedding,
    file,
    length,
    quality,
    sampler,
    splitting,
    state,
    template,
    tokenizer,
    vision,
)
from tokenglass.diagnostics.doctor.local.exam import Check, Exam
from tokenglass.diagnostics.doctor.result import FILE_GROUPS, Result
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.worker.lab import Lab

_GROUPS = file, download, tokenizer, splitting, template, quality, length, state, backend, sampler, embedding, vision
_LOADING = ("file.structure", "file.loads")
CHECKS: dict[str, Check] = {name: check for group in _GROUPS for name, check in group.CHECKS.items()}


def begin(lab: Lab, settings: Settings) -> list[str]:
    """Fetch the model, forget the last examination, and list the checks."""
    lab.memo.clear()
    if settings.model:
        resolve(settings.model, lab.progress)
    else:
        lab.header(settings)  # raises the usual message
    with suppress(InputError):  # file.structure reports it
        settings = lab.advised(settings)
    if plain := {name: SPECS[name].default for name in adapted(settings)}:
        try:
            lab.model(settings.changed(REFERENCE))
        except InputError:
            if all(run(lab, name, settings.changed(plain), True, None).status != "fail" for name in _LOADING):
                raise  # the flags are at fault
    return list(CHECKS)


def run(lab: Lab, name: str, settings: Settings, quick: bool, tokenizer: str | None) -> Result:
    exam = Exam(lab, settings, quick, tokenizer)
    return (
        exam.attributed(CHECKS[name]) if name.startswith(FILE_GROUPS) and name not in _LOADING else CHECKS[name](exam)
    )
