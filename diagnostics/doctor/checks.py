"""The table of checks, and the jobs that run one in the worker."""

from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.doctor import backend, embedding, file, length, quality, sampler, state, template, tokenizer
from tokenglass.diagnostics.doctor.exam import Check, Exam
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine.host import Host
from tokenglass.engine.models.locate import resolve

CHECKS: dict[str, Check] = {}
for module in (file, tokenizer, template, quality, length, state, backend, sampler, embedding):
    CHECKS |= module.CHECKS


def begin(host: Host, settings: Settings) -> list[str]:
    """Fetch the model, forget the last examination, and list the checks."""
    host.memo.clear()
    if settings.model:
        resolve(settings.model, host.progress)
    else:
        host.header(settings)  # raises the usual message
    return list(CHECKS)


def run(host: Host, name: str, settings: Settings, quick: bool, tokenizer: str | None) -> Result:
    return CHECKS[name](Exam(host, settings, quick, tokenizer))
