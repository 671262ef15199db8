"""Sending a server's recorded request again, and keeping a form of it that shows the fault."""

from collections.abc import Callable

from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects.request_runner import RequestRunner
from tokenglass.diagnostics.why.subjects.server_report import FailingRequest
from tokenglass.diagnostics.why.symptom import Symptom, token_count
from tokenglass.diagnostics.why.trials import UNCHANGED, Outcome, Trial
from tokenglass.engine.remote.apis.api import Record

_WORDINGS = 3  # a flag must end the fault in this many draws, so that rounding alone cannot seem to
_QUICK_TOKENS = 24


class Resends:
    """With a symptom, making one finds the form of the request that gives it again. Later trials start from that."""

    def __init__(self, runner: RequestRunner, symptom: Symptom, log: Log) -> None:
        self.failing: FailingRequest | None = None  # the request for the report
        self._runner = runner
        self._symptom = symptom
        self._log = log
        self._as_recorded = self._find_failing_form() if symptom else None

    def _find_failing_form(self) -> Trial:
        runner = self._runner
        body = runner.body
        forms = {"as it was": body}
        if runner.uncached(body) != body:
            forms = {"with nothing cached": runner.uncached(body)} | forms
        if self._symptom.is_error and body != runner.recorded_body:  # an error may come late in a long reply
            forms["with no seed or limit added"] = runner.recorded_body
        for label, form in forms.items():
            trial = self.send(form, label)
            runner.body = form
            if trial.outcome is Outcome.REPRODUCED:
                self.failing = FailingRequest(runner, form, trial.reply, self._outcome)
                break
        return trial

    @property
    def as_recorded(self) -> Trial:
        assert self._as_recorded, "only a reply with a symptom is sent again"
        return self._as_recorded

    def send(self, body: Record, label: str) -> Trial:
        self._log.doing(f"Sending it again, {label}")
        trial = self._symptom.judge(self._runner.send(body))
        self._log.step(f"Sent again, {label}: {trial.seen}.")
        return trial

    def _outcome(self, reply: Recording) -> Outcome:
        return self._symptom.judge(reply).outcome

    def outcome_of_several_draws(self) -> Outcome:
        outcomes = {self._outcome(self._runner.run(UNCHANGED, draw)) for draw in range(_WORDINGS)}
        return outcomes.pop() if len(outcomes) == 1 else Outcome.INCONCLUSIVE

    def keep_failing(self, body: Record, reply: Recording, judge: Callable[[Recording], Outcome]) -> None:
        """Take this request for the report, unless that has one. It asks for a few tokens, if those show the fault."""
        if self.failing:
            return
        self.failing = FailingRequest(self._runner, body, reply, judge)
        if token_count(reply) > _QUICK_TOKENS and not self._runner.api.embeds:
            quick_body = self._runner.limited(body, _QUICK_TOKENS)
            quick_reply = self._runner.send(quick_body)
            if judge(quick_reply) is Outcome.REPRODUCED:
                self.failing = FailingRequest(self._runner, quick_body, quick_reply, judge)
