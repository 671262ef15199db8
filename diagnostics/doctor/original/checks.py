"""The functions of the `original` group's checks, and the jobs that run them in the worker."""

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
from tokenglass.engine import Message
from tokenglass.engine.worker.lab import Lab

FUNCTIONS: dict[str, Callable[[Exam, Original], Result]] = {
    "original.config": config,
    "original.tokenizer": tokenizer,
    "original.template": template,
    "original.special_tokens": special_tokens,
    "original.tensors": tensors,
    "original.layers": layers,
    "original.logits": logits,
}


def begin(lab: Lab, settings: Settings, spec: str) -> None:
    """Open the original, so that a wrong one is refused before any check runs."""
    try:
        lab.header(settings)
    except InputError:  # file.structure reports it
        return
    open_original(lab, settings, spec)


def run(
    lab: Lab, name: str, settings: Settings, quick: bool, spec: str, ids: list[int] | None, messages: list[Message]
) -> Result:
    """Run one check against the original `spec`. `ids` and `messages` are the user's own, to be tried too."""

    def check(exam: Exam) -> Result:
        return FUNCTIONS[name](exam, open_original(lab, exam.settings, spec))

    return Exam(lab, settings, quick, ids=ids, messages=messages).run_file_check(check)
