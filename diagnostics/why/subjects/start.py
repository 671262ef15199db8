"""A server that never came up, started again with other flags."""

from collections.abc import Iterator
from typing import Any

from tokenglass.configs import SPECS, Settings
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.start import at_hand
from tokenglass.diagnostics.why.start.diagnosis import Diagnosis
from tokenglass.diagnostics.why.start.examination import Known, examine
from tokenglass.diagnostics.why.start.log_parser import ParsedLog, parse
from tokenglass.diagnostics.why.subjects.flag_search import Culprits, FlagSearch, describe_trial, listing
from tokenglass.diagnostics.why.trials import Outcome
from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.remote import llama_flags
from tokenglass.engine.remote.command_line import MODEL_FLAGS, Option
from tokenglass.engine.remote.command_secrets import without_secrets
from tokenglass.engine.remote.launch import LaunchedServer

_SIZING = ("batch", "ubatch", "flash_attn", "cache_type_k", "cache_type_v", "swa_full")
_WITHOUT_GPU: list[dict[str, Any]] = [{"gpu_layers": 0}, {"gpu_layers": 0, "device": "none"}]
_WITH_LITTLE_MEMORY: list[dict[str, Any]] = [{"context": 4096}, {"gpu_layers": 0, "context": 4096}]
_SIGNAL_STATUSES = range(129, 160)  # as a shell gives them
_SEGFAULT_STATUS = 139
_RESULTS = {
    Outcome.CLEAN: "it starts",
    Outcome.REPRODUCED: "it fails in the same way",
    Outcome.INCONCLUSIVE: "it fails in another way",
}


class FailedStart:
    """`error` is how `server` has just failed. `model` is its file, if the command does not name that."""

    def __init__(self, server: LaunchedServer, error: NeverCameUp, log: Log, model: str | None) -> None:
        self._server = server
        self._command = server.command
        self._error = error
        self._log = log
        self._model = model
        self._parsed = self._parse(error)

    def diagnose(self) -> Diagnosis:
        explanation = self._log.explanation
        kept_log = self._server.keep_log()
        explanation.log = str(kept_log) if kept_log else None
        explanation.reproduce = without_secrets(self._server.line)
        self._log.step(f"The server never came up: it {self._error.outcome}.")
        diagnosis = examine(self._parsed, self._known(), self._log.listen)
        is_out_of_reach = self._error.status is None and diagnosis.verdict == "healthy"
        if is_out_of_reach:
            summary = f"Its log says that it started, but it {self._error.outcome} at {self._server.url}."
            diagnosis.becomes("port", summary, "It must listen on 127.0.0.1, at the port that {port} stands for.")
            return diagnosis
        if diagnosis.cause == "port":
            diagnosis.advice = "The port that it was given was free. Check its host, its SSL files and any other port."
        elif diagnosis.verdict in ("healthy", "inconclusive"):
            self._by_its_ending(diagnosis)
        self._experiment(diagnosis)
        return diagnosis

    def _by_its_ending(self, diagnosis: Diagnosis) -> None:
        """Say what is known of a start whose log names no cause."""
        diagnosis.unusual_verdict = None
        diagnosis.summary = f"The server {self._error.outcome}, and no line that Tokenglass knows says why."
        if self._error.status is None:
            diagnosis.advice = "If it was still loading or downloading, raise --timeout."
        elif self._error.status == 0:
            diagnosis.advice = "Leave out any & or -d that sends the server to the background."
        else:
            diagnosis.advice = "Run the command with the server's most verbose logging, and read its end."

    def _parse(self, error: NeverCameUp) -> ParsedLog:
        """The log, with a last line for a signal, of which the server itself says nothing."""

        def blocks() -> Iterator[bytes]:
            yield from self._server.read_log()
            if error.status in _SIGNAL_STATUSES:
                yield f"\n(it ended with status {error.status})\n".encode()

        return parse(blocks())

    def _known(self) -> Known:
        arguments = self._command.arguments
        given = llama_flags.settings_in(arguments, ("context", *_SIZING))
        context = given.pop("context", None)
        facts = {"context": str(context)} if context else {}
        file = at_hand.find_file(self._model or self._command.value(*MODEL_FLAGS))
        is_the_failing_file = self._model or not self._parsed.failure or "model" not in self._parsed.failure.facts
        return Known(file if is_the_failing_file else None, facts, Settings().changed(given))

    # Experiments

    def _experiment(self, diagnosis: Diagnosis) -> None:
        options = self._command.removable
        if not options:
            diagnosis.not_tested["flag"] = "The command has no flag or variable that is plainly the server's to spare."
            self._try_remedies(diagnosis)
            return
        search = FlagSearch(options, self._trial_with)
        culprits = search.run()
        if culprits is None:
            diagnosis.flaws.append("The same command does not fail in that way when it is run again.")
            if search.outcome(options) is Outcome.CLEAN:
                self._log.explanation.command = without_secrets(self._command.text)
            return
        if culprits.cures:
            self._blame(diagnosis, culprits)
        elif culprits.failing:
            diagnosis.not_tested["flag"] = "It does not start without its optional flags either, for another reason."
        elif diagnosis.cause != "flag":  # which may be about a word that had to stay
            diagnosis.ruled_out["flag"] = "It fails in the same way without its optional flags and variables."
        if diagnosis.cause == "memory" or not culprits.cures:
            self._try_remedies(diagnosis)

    def _trial_with(self, kept: list[Option]) -> Outcome:
        left_out = [option for option in self._command.removable if option not in kept]
        return self._trial(self._command.without(left_out), describe_trial(kept, left_out))

    def _trial(self, command: str, label: str) -> Outcome:
        self._log.doing(f"Starting it {label}")
        try:
            self._server.start(command)
        except NeverCameUp as error:
            outcome = Outcome.REPRODUCED if self._is_the_same_failure(error) else Outcome.INCONCLUSIVE
        else:
            self._server.stop()
            outcome = Outcome.CLEAN
        self._log.step(f"Started {label}: {_RESULTS[outcome]}.")
        return outcome

    def _is_the_same_failure(self, error: NeverCameUp) -> bool:
        """Lines differ in their times and figures, so two failures are compared by the rules that they match."""
        first = self._parsed.failure
        again = self._parse(error).failure
        if first is None and again is None:
            return error.status == self._error.status
        if first is None or again is None:
            return False
        if first.rule.name == again.rule.name:
            return True
        # llama-server logs on a thread of its own, so a segmentation fault can lose the lines that gave its reason.
        are_segfaults = error.status == self._error.status == _SEGFAULT_STATUS
        return are_segfaults and "crash" in (first.rule.cause, again.rule.cause)

    def _blame(self, diagnosis: Diagnosis, culprits: Culprits[Option]) -> None:
        explanation = self._log.explanation
        explanation.failing_flags = [str(option) for option in culprits.failing]
        cure = culprits.cures[0]
        explanation.command = without_secrets(self._command.without(cure))
        diagnosis.flag = " ".join(f"no {option.name}" for option in cure)
        diagnosis.setting = llama_flags.setting_of(cure[0].name) if len(cure) == 1 else None
        names_a_file = any(option.value.endswith(".gguf") for option in cure)
        cures = [listing(cure) for cure in culprits.cures]
        diagnosis.blame_flags(listing(culprits.failing), cures, names_a_file=names_a_file)
        inherited = [option.name for option in cure if option.span is None]
        if inherited:
            diagnosis.advice += f" Your environment sets {' and '.join(inherited)}."
        if diagnosis.cause == "flag" and len(culprits.failing) == 1:
            self._try_other_spelling(diagnosis, culprits.failing[0])

    def _try_other_spelling(self, diagnosis: Diagnosis, option: Option) -> None:
        """A switch has come to take on or off, as -fa did. That keeps what the user asked for."""
        if not option.is_flag or option.value not in ("", "on"):
            return
        spelling = option.name if option.value else f"{option.name} on"
        command = self._command.without([option], adding=[spelling])
        if self._trial(command, f"with {spelling}") is Outcome.CLEAN:
            self._log.explanation.command = without_secrets(command)
            diagnosis.flag = spelling
            diagnosis.advice = f"Write {spelling} in place of {option}."

    def _try_remedies(self, diagnosis: Diagnosis) -> None:
        """Other values, and flags that the user did not give. They are spelt as in llama.cpp, so it must be that."""
        if not self._parsed.runtime.takes_llama_flags or not self._command.takes_more_flags:
            return
        remedies: list[dict[str, Any]] = []
        if diagnosis.cause == "memory":
            remedies = [*diagnosis.remedies, *_WITH_LITTLE_MEMORY]
        elif diagnosis.cause in ("device", "crash"):
            remedies = list(_WITHOUT_GPU)
        for remedy in remedies:
            flags = " ".join(SPECS[name].as_flag(value) for name, value in remedy.items())
            command = self._command.changed({SPECS[name].flags: str(value) for name, value in remedy.items()})
            if self._trial(command, f"with {flags}") is Outcome.CLEAN:
                explanation = self._log.explanation
                explanation.command = without_secrets(command)
                diagnosis.flag = flags
                diagnosis.setting = next(iter(remedy)) if len(remedy) == 1 else None
                diagnosis.advice = f"It starts with {flags}. {diagnosis.advice}"
                return
