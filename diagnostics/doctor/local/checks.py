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
)
from tokenglass.diagnostics.doctor.local.exam import Check, Exam
from tokenglass.diagnostics.doctor.result import FILE_GROUPS, Result
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.worker.lab import Lab

_GROUPS = file, download, tokenizer, splitting, template, quality, length, state, backend, sampler, embedding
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
    """The file is not blamed for a failure that goes with an adapter or an override."""
    result = CHECKS[name](Exam(lab, settings, quick, tokenizer))
    if result.status != "fail" or name in _LOADING or not name.startswith(FILE_GROUPS):
        return result
    given = adapted(settings := lab.advised(settings))
    for left_out in [[each] for each in given] + [given] * (len(given) > 1):
        plain = settings.changed({each: SPECS[each].default for each in left_out})
        if CHECKS[name](Exam(lab, plain, quick, tokenizer)).status != "fail":
            flags = " ".join(SPECS[each].as_flag(getattr(settings, each)) for each in left_out)
            result.summary = f"With {flags}: {result.summary} The file alone passes."
            result.evidence["setting"], result.advice = left_out[0], f"Leave out {SPECS[left_out[0]].flags[0]}."
            break
    return result
