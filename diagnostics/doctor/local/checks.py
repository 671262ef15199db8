"""The table of a local model's checks, and the jobs that run them in the worker."""

from contextlib import suppress

from tokenglass.configs import InputError, Settings
from tokenglass.configs.schema import adapted
from tokenglass.diagnostics.compare.divergence import REFERENCE
from tokenglass.diagnostics.doctor.local import (
    backend,
    download,
    embedding,
    file,
    length,
    projector,
    quality,
    sampler,
    state,
    template,
    tokenizer,
    tokenizer_metadata,
)
from tokenglass.diagnostics.doctor.local.exam import Check, Exam, with_defaults
from tokenglass.diagnostics.doctor.result import FILE_GROUPS, Result
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.worker.lab import Lab

# By id, in the order in which they run.
CHECKS: dict[str, Check] = {
    **file.CHECKS,
    **download.CHECKS,
    **tokenizer.CHECKS,
    **tokenizer_metadata.CHECKS,
    **template.CHECKS,
    **quality.CHECKS,
    **length.CHECKS,
    **state.CHECKS,
    **backend.CHECKS,
    **sampler.CHECKS,
    **embedding.CHECKS,
    **projector.CHECKS,
}
_LOADING_CHECKS = ("file.structure", "file.loads")


def begin(lab: Lab, settings: Settings) -> list[str]:
    """Forget the last examination, fetch the model, and list the ids of the checks."""
    lab.memo.clear()
    if settings.model:
        resolve(settings.model, lab.progress)
    else:
        lab.header(settings)  # raises the usual message for a missing model
    with suppress(InputError):  # file.structure reports it
        settings = lab.advised(settings)
    _require_adapters_load(lab, settings)
    return list(CHECKS)


def _require_adapters_load(lab: Lab, settings: Settings) -> None:
    """Raise an InputError if the user's adapters or overrides stop a sound file from loading."""
    adapting = adapted(settings)
    if not adapting:
        return
    try:
        lab.model(settings.changed(REFERENCE))
    except InputError:
        file_alone = Exam(lab, with_defaults(settings, adapting), quick=True)
        if all(CHECKS[name](file_alone).status != "fail" for name in _LOADING_CHECKS):
            raise


def run(lab: Lab, name: str, settings: Settings, quick: bool, tokenizer_json: str | None) -> Result:
    """Run the check with this id."""
    exam = Exam(lab, settings, quick, tokenizer_json)
    check = CHECKS[name]
    if name.startswith(FILE_GROUPS) and name not in _LOADING_CHECKS:
        return exam.run_file_check(check)
    return check(exam)
