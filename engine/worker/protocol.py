"""What crosses the worker's pipe, as one pickle after another.

The parent sends a `JobRequest`, or a job's bare number to cancel it. The worker answers with `Frame`s.
"""

from typing import Any, NamedTuple

from tokenglass.engine.events import Event


class JobRequest(NamedTuple):
    number: int  # counts this worker's jobs, from 1
    interval: float  # seconds for which events may wait, to be sent together
    name: str  # module:function
    arguments: bytes  # pickled apart, so that a failure to read them fails only this job


class Outcome(NamedTuple):
    """What a job returned, or raised."""

    value: Any = None
    error: BaseException | None = None


class Frame(NamedTuple):
    job_number: int
    events: list[Event]
    outcome: Outcome | None  # only in a job's last frame
