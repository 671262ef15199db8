"""Running a request with the detectors on and a trace being written."""

from contextlib import closing

from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.writing import TraceWriter
from tokenglass.engine import Backend, Crashed, EngineError, InternalError, Listener, ignore, structured
from tokenglass.engine.events import ENDED, Done, Event, Failed, Notice
from tokenglass.engine.remote.errors import Refused


def record(backend: Backend, recording: Recording, listener: Listener = ignore) -> Recording:
    """Fill `recording` with the reply to its request, and pass each event on.

    If this raises EngineError, the recording and its trace keep the partial reply.
    """
    settings = recording.request.settings
    bounded = structured.constrains(settings) and settings.max_tokens >= 0  # a schema can ask for repetition
    stop_loops, looped = settings.stop_loops and not settings.ignore_eos and not bounded, False

    def take(event: Event) -> None:
        recording.add(event)
        problem = writer.write(event)
        listener(event)
        if problem:
            take(Notice(problem))

    with closing(TraceWriter(recording)) as writer, closing(backend.generate(recording.request)) as events:
        try:
            for event in events:
                if isinstance(event, Done) and looped and event.finish_reason not in ENDED:
                    event.finish_reason = "loop"
                take(event)
                if stop_loops and not looped and recording.runaway:
                    looped = True
                    backend.cancel()
        except EngineError as error:
            internal, crashed = isinstance(error, InternalError), isinstance(error, Crashed)
            status = error.status if isinstance(error, Refused) else None
            take(Failed(str(error), "internal" if internal else "crashed" if crashed else "other", status))
            raise
    return recording
