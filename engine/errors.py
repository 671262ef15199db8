"""What can go wrong in a call. Each keeps its type across the worker's pipe, and verdicts go by the type."""

import traceback
from pathlib import Path
from typing import Literal

from tokenglass.configs.errors import EngineError, InputError

ContextBound = Literal["setting", "memory", "training"]
_MORE_ROOM: dict[ContextBound, str] = {
    "setting": "raise the context (-c)",
    "memory": "free some memory, since the context can grow no further in what is left",
    "training": "use a model that was trained on a longer context",
}


class ContextFull(InputError):
    """The tokens do not fit in the context."""


class PromptTooLong(ContextFull):
    """The latest turn leaves no room for a reply. `bound` is what keeps the context from being larger."""

    def __init__(self, needed: int, image_rows: int, context: int, bound: ContextBound) -> None:
        super().__init__(needed, image_rows, context, bound)
        self.needed = needed
        self.image_rows = image_rows
        self.context = context
        self.bound = bound

    def __str__(self) -> str:
        size = f"{self.needed} tokens"
        remedy = "shorten it"
        if self.image_rows:
            size += f", {self.image_rows} of them for images,"
            remedy = "lower --image-max-tokens"
        return (
            f"the prompt needs {size} and the context holds {self.context}, which leaves none for a reply: "
            f"{remedy} or {_MORE_ROOM[self.bound]}"
        )


class NoTemplate(InputError):
    """A chat was asked of a model that has no chat template."""


class CannotLoad(InputError):
    """The model cannot be loaded as it was asked for. A subclass says why."""


class NoSuchModel(CannotLoad):
    """There is no model, or no file, of that name."""


class DamagedFile(CannotLoad):
    """A file is cut short, lacks a part, or is no GGUF."""


class NoSuchDevice(CannotLoad):
    """--device names one that this build does not have."""


class DoesNotFit(CannotLoad):
    """The context would take more memory than there is."""


class WrongProjector(CannotLoad):
    """--mmproj names a file that is no projector."""


class LoadRefused(CannotLoad):
    """llama.cpp refused a file, or the settings for it."""

    def __init__(self, message: str, reason: str = "", log: str = "") -> None:
        super().__init__(message)
        self.reason = reason  # in llama.cpp's own words
        self.log = log or reason  # all that it logged


class Unsupported(CannotLoad):
    """The model's file is for another runtime. This says nothing about whether the file is sound."""


class Crashed(EngineError):
    """llama.cpp aborted, or failed to compute a valid batch. Only this error is evidence against a runtime."""


class OutOfMemory(EngineError):
    """A buffer could not be allocated."""


class NoRuntime(EngineError):
    """llama.cpp's library does not load on this machine. This says nothing about any model."""


class NeverCameUp(EngineError):
    """A server that --launch started has ended, or did not answer in time."""

    def __init__(self, outcome: str, status: int | None, last_lines: str) -> None:
        super().__init__(f"the server never came up: it {outcome}{': ' if last_lines else ''}{last_lines}")
        self.outcome = outcome  # such as "ended with status 1"
        self.status = status  # None if it was still running
        self.log: Path | None = None  # where all that it printed is kept


class InternalError(EngineError):
    """A bug in Tokenglass. It says nothing about the model, the runtime or the server."""

    def __str__(self) -> str:
        return f"Tokenglass itself failed, which says nothing about the model: {self.args[0]}"

    @classmethod
    def of(cls, error: Exception) -> "InternalError":
        """Wrap an exception that Tokenglass did not mean to raise, with the place that raised it."""
        place = traceback.extract_tb(error.__traceback__)[-1]
        return cls(f"{error!r:.300} in {place.name} ({Path(place.filename).name}:{place.lineno})")


class Interrupted(Exception):
    """A call was cancelled before it had a result."""
