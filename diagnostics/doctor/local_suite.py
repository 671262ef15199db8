"""A local model's checks, from the parent's side: where each runs, and what an error in one proves."""

from dataclasses import dataclass, replace

from tokenglass.diagnostics.doctor.chat import checks as chat_checks
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.local.handles import checks as local_checks
from tokenglass.diagnostics.doctor.local.handles import result_key
from tokenglass.diagnostics.doctor.original.handles import checks as original_checks
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.result_cache import ResultCache
from tokenglass.diagnostics.doctor.suite import Obstacle, ResultOf, Suite, obstacle_in
from tokenglass.diagnostics.doctor.table import Check, Need, UserText
from tokenglass.engine import Backend, Crashed, InputError, Listener, Message, Settings
from tokenglass.engine.errors import Unsupported

_CHECKS_OF_FLAGS = ("backend.loads", "tokenizer.agreement")  # bad input in these is the user's, and not the file's


@dataclass
class Options:
    """What an examination of a local model is given besides the settings. See `examine`."""

    quick: bool
    tokenizer: str | None
    original: str | None
    ids: list[int] | None
    messages: list[Message]
    remembered: bool


class LocalSuite(Suite):
    def __init__(self, backend: Backend, settings: Settings, options: Options, listener: Listener) -> None:
        """Fetch the model and any original, so that a wrong one is refused before a check runs."""
        self._backend = backend
        self._settings = settings
        self._options = options
        self._client = Client(backend, settings)
        self._cache = ResultCache()
        backend.call(local_checks.begin, settings, listener=listener)
        if options.original:
            backend.call(original_checks.begin, settings, options.original, listener=listener)

    def run(self, check: Check, listener: Listener) -> Result:
        key = self._key(check, listener)
        if not key:
            return self._run_afresh(check, listener)
        earlier = self._cache.get(key) if self._options.remembered else None
        if earlier:
            return earlier
        self._cache.discard(key)  # what is found now replaces it, even if that is a crash
        result = self._run_afresh(check, listener)
        files_are_unchanged = self._key(check, listener) == key
        if files_are_unchanged:
            self._cache.put(key, result)
        return result

    def _key(self, check: Check, listener: Listener) -> str | None:
        """The key under which a check's result is remembered. None if it is not to be."""
        options = self._options
        user_text: dict[UserText, object] = {
            "ids": options.ids,
            "messages": options.messages,
            "template variables": self._settings.chat_template_kwargs,
        }
        if not check.of_file or any(user_text[name] for name in check.may_quote):
            return None
        return self._backend.call(
            result_key.make,
            check,
            self._settings,
            options.quick,
            options.tokenizer,
            options.original,
            listener=listener,
        )

    def _run_afresh(self, check: Check, listener: Listener) -> Result:
        options = self._options
        if check.id in chat_checks.FUNCTIONS:
            return replace(chat_checks.FUNCTIONS[check.id](self._client), reproduce=None)
        if Need.ORIGINAL in check.needs:
            assert options.original
            return self._backend.call(
                original_checks.run,
                check.id,
                self._settings,
                options.quick,
                options.original,
                options.ids,
                options.messages,
                listener=listener,
            )
        return self._backend.call(
            local_checks.run, check.id, self._settings, options.quick, options.tokenizer, listener=listener
        )

    def obstacle(self, need: Need, result_of: ResultOf) -> Obstacle | None:
        match need:
            case Need.WHOLE_FILE:
                return obstacle_in(result_of("file.structure"))
            case Need.LOADED_MODEL:
                return obstacle_in(result_of("file.loads"))
            case Need.GENERATION if not result_of("file.loads").evidence["generates"]:
                return "The model is an encoder: it generates no text."
            case Need.USER_SETTINGS:
                return obstacle_in(result_of("backend.loads"))
            case Need.IMAGES:
                return obstacle_in(result_of("vision.projector"))
        return None

    def verdict(self, check: Check, error: Exception) -> Result | None:
        if isinstance(error, Unsupported):
            raise error
        if isinstance(error, InputError) and check.id in _CHECKS_OF_FLAGS:
            raise error
        if Need.ORIGINAL in check.needs and not isinstance(error, Crashed):
            return None  # transformers, or the original's own files, are at fault
        if isinstance(error, Crashed | InputError) or check.id == "backend.loads":
            advice = "The check could not finish. If the engine died, try --device none and -fa off."
            return Result("fail", str(error), {"error": str(error)}, advice)
        return None
