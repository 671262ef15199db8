"""What `bench` asks of the worker."""

from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.divergence import figure
from tokenglass.diagnostics.doctor.backend import against_reference
from tokenglass.diagnostics.doctor.exam import Exam
from tokenglass.diagnostics.texts import prose_tokens
from tokenglass.engine.host import Host


def prose(host: Host, settings: Settings, count: int) -> list[int]:
    return prose_tokens(host.chat(settings).context.model.vocab, count)


def divergence(host: Host, settings: Settings) -> float | None:
    """Mean KL from the plain CPU reference, as the doctor's backend checks measure it."""
    host.memo.clear()
    return figure(against_reference(Exam(host, settings), settings).mean)
