"""The local checks, from the parent's side: what each needs, and what an error in one proves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenglass.configs.schema import SPECS, named
from tokenglass.diagnostics.compare.reference import ORIGINAL, ORIGINAL_FILES, OWN_ANSWERS, OWN_FILE, SAME_BUILD, Basis
from tokenglass.diagnostics.doctor.chat import reasoning, tools, vision
from tokenglass.diagnostics.doctor.chat.asker import Asker
from tokenglass.diagnostics.doctor.local.handles import checks
from tokenglass.diagnostics.doctor.original.handles import checks as original_checks
from tokenglass.diagnostics.doctor.result import FILE_GROUPS, Result, Suite
from tokenglass.engine import Backend, Crashed, InputError, Listener, Settings
from tokenglass.engine.errors import Unsupported

_RunCheck = Callable[[str, Listener], Result]
_WITHOUT_LOADING = ("file", "weights", "original.config", "original.tensors")
_USER_SETTINGS = ("length", "state", "backend", "sampler", "tools", "reasoning", "vision")
# These ask through the engine, as a chat does. Only a server has two ways to answer.
_ASKING = {
    name: check
    for name, check in (vision.CHECKS | tools.CHECKS | reasoning.CHECKS).items()
    if not name.endswith(".stream")
}
_GENERATION = ("template", "quality", *_USER_SETTINGS)


class _Local(Suite):
    def __init__(self, backend: Backend, settings: Settings, jobs: dict[str, _RunCheck]) -> None:
        self._backend, self._jobs, self.names = backend, jobs, [*jobs, *_ASKING]
        plain = {name: SPECS[name].default for name in named("Sampling", "system", "raw", "special")}
        self._asker = Asker(backend, settings.changed(plain, temperature=0, seed=1, thinking="off"))

    def run(self, name: str, listener: Listener) -> Result:
        if name in _ASKING:
            return _ASKING[name](self._asker)
        return self._jobs[name](name, listener)

    def basis(self, name: str) -> Basis:
        if name in _ASKING:
            return OWN_ANSWERS
        if name.startswith("original"):
            return ORIGINAL if name in ("original.layers", "original.logits") else ORIGINAL_FILES
        own = name.startswith((*FILE_GROUPS, "vision")) and name != "vision.state"
        return OWN_FILE if own else SAME_BUILD

    def blocker(self, name: str, run: Callable[[str], Result]) -> Result | str | None:
        loads, user = not name.startswith(_WITHOUT_LOADING), name.startswith(_USER_SETTINGS)
        for needed in ("file.structure", *["file.loads"] * loads, *["backend.loads"] * user):
            if needed != name and (run(needed).status == "fail" or run(needed).could_not_finish):
                return run(needed)
            if needed == "file.loads" and name.startswith(_GENERATION) and not run(needed).evidence["generates"]:
                return "The model is an encoder: it generates no text."
        if (
            name.startswith("vision")
            and name != "vision.projector"
            and (first := run("vision.projector")).status != "pass"
        ):
            return first if first.status == "fail" or first.could_not_finish else first.summary
        return None

    def verdict(self, name: str, error: Exception) -> Result | None:
        if isinstance(error, Unsupported):
            raise error
        if isinstance(error, InputError) and name in ("backend.loads", "tokenizer.agreement"):
            raise error  # the user's own flags are at fault
        if name.startswith("original") and not isinstance(error, Crashed):
            return None  # transformers, or the original's own files, are at fault
        if isinstance(error, Crashed | InputError) or name == "backend.loads":
            advice = "The check could not finish. If the engine died, try --device none and -fa off."
            return Result("fail", str(error), {"error": str(error)}, advice)
        return None


@contextmanager
def open_suite(
    backend: Backend,
    settings: Settings,
    quick: bool,
    given: str | None,
    listener: Listener,
    original: str | None = None,
    ids: list[int] | None = None,
) -> Iterator[Suite]:
    """`given` is a tokenizer.json to compare with. The original's checks follow those of the file."""

    def run_local(name: str, listener: Listener) -> Result:
        return backend.call(checks.run, name, settings, quick, given, listener=listener)

    local_names = backend.call(checks.begin, settings, listener=listener)
    jobs: dict[str, _RunCheck] = dict.fromkeys(local_names, run_local)
    if original:

        def run_original(name: str, listener: Listener) -> Result:
            return backend.call(original_checks.run, name, settings, quick, original, ids, listener=listener)

        original_names = backend.call(original_checks.begin, settings, original, listener=listener)
        file_jobs = {name: job for name, job in jobs.items() if name.startswith(FILE_GROUPS)}
        jobs = file_jobs | dict.fromkeys(original_names, run_original) | jobs
    yield _Local(backend, settings, jobs)
