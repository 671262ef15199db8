"""The local checks, from the parent's side: what each needs, and what an error in one proves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenglass.diagnostics.doctor.result import Result, Suite
from tokenglass.engine import Backend, Crashed, InputError, Listener, Settings
from tokenglass.engine.errors import Unsupported

_JOBS = "tokenglass.diagnostics.doctor.local.checks"
_USER_SETTINGS = ("length", "state", "backend", "sampler")
_GENERATION = ("template", "quality", *_USER_SETTINGS)


class _Local(Suite):
    def __init__(self, backend: Backend, names: list[str], *arguments: object) -> None:
        self._backend, self.names, self._arguments = backend, names, arguments

    def run(self, name: str, listener: Listener) -> Result:
        result: Result = self._backend.call(f"{_JOBS}:run", name, *self._arguments, listener=listener)
        return result

    def blocker(self, name: str, run: Callable[[str], Result]) -> Result | str | None:
        loads, user = not name.startswith(("file", "weights")), name.startswith(_USER_SETTINGS)
        for needed in ("file.structure", *["file.loads"] * loads, *["backend.loads"] * user):
            if needed != name and (run(needed).status == "fail" or run(needed).broken):
                return run(needed)
            if needed == "file.loads" and name.startswith(_GENERATION) and not run(needed).evidence["generates"]:
                return "The model is an encoder: it generates no text."
        return None

    def verdict(self, name: str, error: Exception) -> Result | None:
        if isinstance(error, Unsupported):
            raise error
        if isinstance(error, InputError) and name in ("backend.loads", "tokenizer.agreement"):
            raise error  # the user's own flags are at fault
        if isinstance(error, Crashed | InputError) or name == "backend.loads":
            advice = "The check could not finish. If the engine died, try --device none and -fa off."
            return Result("fail", str(error), {"error": str(error)}, advice)
        return None


@contextmanager
def opened(backend: Backend, settings: Settings, quick: bool, given: str | None, listener: Listener) -> Iterator[Suite]:
    """`given` is a tokenizer.json to compare with."""
    yield _Local(backend, backend.call(f"{_JOBS}:begin", settings, listener=listener), settings, quick, given)
