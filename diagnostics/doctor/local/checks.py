"""The functions of a local model's checks, and the jobs that run them in the worker."""

from contextlib import suppress

from tokenglass.configs import InputError, Settings
from tokenglass.configs.schema import adapted
from tokenglass.diagnostics.compare.divergence import REFERENCE
from tokenglass.diagnostics.doctor import table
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
from tokenglass.diagnostics.doctor.local.exam import CheckFunction, Exam, with_defaults
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.worker.lab import Lab

FUNCTIONS: dict[str, CheckFunction] = {
    **file.FUNCTIONS,
    **download.FUNCTIONS,
    **tokenizer.FUNCTIONS,
    **tokenizer_metadata.FUNCTIONS,
    **template.FUNCTIONS,
    **quality.FUNCTIONS,
    **length.FUNCTIONS,
    **state.FUNCTIONS,
    **backend.FUNCTIONS,
    **sampler.FUNCTIONS,
    **embedding.FUNCTIONS,
    **projector.FUNCTIONS,
}
_LOADING_CHECKS = ("file.structure", "file.loads")


def begin(lab: Lab, settings: Settings) -> None:
    """Forget the last examination, and fetch the model."""
    lab.memo.clear()
    if settings.model:
        resolve(settings.model, lab.progress)
    else:
        lab.header(settings)  # raises the usual message for a missing model
    with suppress(InputError):  # file.structure reports it
        settings = lab.advised(settings)
    _require_adapters_load(lab, settings)


def _require_adapters_load(lab: Lab, settings: Settings) -> None:
    """Raise an InputError if the user's adapters or overrides stop a sound file from loading."""
    adapting = adapted(settings)
    if not adapting:
        return
    try:
        lab.model(settings.changed(REFERENCE))
    except InputError:
        file_alone = Exam(lab, with_defaults(settings, adapting), quick=True)
        if all(FUNCTIONS[name](file_alone).status != "fail" for name in _LOADING_CHECKS):
            raise


def run(lab: Lab, name: str, settings: Settings, quick: bool, tokenizer_json: str | None) -> Result:
    """Run the check with this id."""
    exam = Exam(lab, settings, quick, tokenizer_json)
    check = FUNCTIONS[name]
    if table.check(name, "local").of_file and name not in _LOADING_CHECKS:
        return exam.run_file_check(check)
    return check(exam)
