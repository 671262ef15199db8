"""The table of the `original` group's checks, and the jobs that run them in the worker."""

from collections.abc import Callable

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare.original.same_model import open_original
from tokenglass.diagnostics.compare.original.source import Original
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.original.computation import layers, logits
from tokenglass.diagnostics.doctor.original.config import config
from tokenglass.diagnostics.doctor.original.special_tokens import special_tokens
from tokenglass.diagnostics.doctor.original.template import template
from tokenglass.diagnostics.doctor.original.tensors import tensors
from tokenglass.diagnostics.doctor.original.tokenizer import tokenizer
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine.worker.lab import Lab

CHECKS: dict[str, Callable[[Exam, Original], Result]] = {
    "original.config": config,
    "original.tokenizer": tokenizer,
    "original.template": template,
    "original.special_tokens": special_tokens,
    "original.tensors": tensors,
    "original.layers": layers,
    "original.logits": logits,
}


def begin(lab: Lab, settings: Settings, spec: str) -> list[str]:
    """List the checks, after opening the original, so that a wrong one is refused before any of them runs."""
    try:
        lab.header(settings)
    except InputError:  # file.structure reports it
        return list(CHECKS)
    open_original(lab, settings, spec)
    return list(CHECKS)


def run(lab: Lab, name: str, settings: Settings, quick: bool, spec: str, ids: list[int] | None) -> Result:
    """Run one check against the original `spec`. Those that run the model use `ids`, if they are given."""

    def check(exam: Exam) -> Result:
        return CHECKS[name](exam, open_original(lab, exam.settings, spec))

    return Exam(lab, settings, quick, ids=ids).run_file_check(check)
