"""A reply that Tokenglass's own engine made."""

from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from tokenglass.configs.schema import ADAPTING
from tokenglass.diagnostics.compare.reference import SAME_BUILD
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.original.handles import checks
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.guesses import LocalModel
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects import local_report
from tokenglass.diagnostics.why.subjects.local_trial import generate, messages_of_trial, seed_of
from tokenglass.diagnostics.why.subjects.model_file import ModelFile
from tokenglass.diagnostics.why.subjects.recorded_calls import RecordedCalls
from tokenglass.diagnostics.why.subjects.replays import Replays
from tokenglass.diagnostics.why.subjects.subject import Comparison, Diagnosis, Runner, Subject, TemplateInUse
from tokenglass.diagnostics.why.symptom import Symptom
from tokenglass.diagnostics.why.trials import Change
from tokenglass.engine import Backend, Message, Request
from tokenglass.engine.worker.handles import jobs

_LEAD = 100  # tokens before a late fault, from which a trial samples anew


class _LocalRunner(Runner):
    """Generates a local reply anew. A trial keeps the reply's start if the fault came late."""

    def __init__(self, engine: Backend, calls: RecordedCalls, symptom: Symptom, log: Log) -> None:
        self.messages = _messages_seen(calls.recording)
        self._engine = engine
        self._calls = calls
        self._symptom = symptom
        self._log = log

    def run(self, change: Change, draw: int) -> Recording:
        request = self.request(change, draw)
        kept = self._sound_tokens()
        request.prefix_ids = self._calls.prompt.prefix_ids + kept
        room = max(_LEAD, self._symptom.room - len(request.prefix_ids)) if request.prefix_ids else self._symptom.room
        request.settings = request.settings.changed(max_tokens=room)
        if not self.messages:
            request.prompt_ids = self._calls.prompt_ids + kept
        return generate(self._engine, request, self._log)

    def request(self, change: Change, draw: int) -> Request:
        recorded = self._calls.settings
        context = self._calls.recording.request.settings.context  # a trial may be longer, and so may need it to grow
        settings = recorded.changed(change.settings, seed=seed_of(recorded.seed, draw), context=context, system="")
        return Request(messages_of_trial(self.messages, settings, change, draw), settings)

    def _sound_tokens(self) -> list[int]:
        recording = self._calls.recording
        if not recording.faults or self._symptom.is_structural:
            return []
        count = max(0, recording.token_at(recording.faults[0].start) - _LEAD)
        return (recording.ids or [])[:count]


class LocalReply(Subject):
    """`model` is where its file is now, and `original` is the checkpoint that the file came from."""

    runtime_verdict = "runtime"
    reference = SAME_BUILD
    basis = SAME_BUILD
    runner: _LocalRunner

    def __init__(
        self, engine: Backend, recording: Recording, log: Log, model: str | None, original: str | None
    ) -> None:
        super().__init__(recording, log)
        self.backend = engine
        self._calls = RecordedCalls(engine, recording, model)
        self._replays = Replays(engine, self._calls, log)
        self.runner = _LocalRunner(engine, self._calls, self.symptom, log)
        self.messages = self.runner.messages

        settings = self._calls.settings
        self.sampling = settings.values("Sampling") | {"reasoning_budget": settings.reasoning_budget}
        self.runtime = {name: getattr(settings, name) for name in (*ADAPTING, "cache_type_k", "cache_type_v")}
        self._file = ModelFile(engine, self._calls.reference_settings, log, original, messages=self.messages)
        if not recording.request.images:  # the original is given no image
            self._file.ids = self._calls.tokens[: self._calls.last + 1]
        if original:
            log.doing("Opening the original")  # so that a wrong one is refused before the long work
            self._file.call(checks.begin, self._file.settings, original)
        else:
            log.explanation.source = self._file.call(jobs.source, settings)

    @property
    def file(self) -> ModelFile:
        return self._file

    @property
    def template(self) -> TemplateInUse:
        given = self._calls.settings.template
        return TemplateInUse("setup", given) if given else TemplateInUse("model_file")

    def runner_for(self, change: Change) -> Runner | None:
        needs_messages = change.rewrite or not {"template", "raw", "override_kv"}.isdisjoint(change.settings)
        return None if needs_messages and not self.messages else self.runner

    def repeats(self) -> bool:
        return True  # the seed is recorded, and a computation that varies is blamed before anything asks

    def prompt(self, change: Change) -> str | None:
        if not self.messages:
            return None
        preview = self._file.preview(self.runner.request(change, draw=0))
        return preview.text if preview else None

    @cached_property
    def comparison(self) -> Comparison:
        comparison = self._replays.compare(self.lossy_cache)
        self._file.settings = self._replays.reference_settings
        return comparison

    def diagnose(self) -> Diagnosis:
        return self._replays.diagnose()

    def client(self) -> Client:
        return Client(self.backend, self._file.settings)

    def local_model(self) -> LocalModel:
        request = replace(self.recording.request, settings=self._calls.settings, prompt_ids=self._calls.prompt_ids)
        return LocalModel(self.backend, request)

    def prepare_report(self) -> None:
        self.log.explanation.reproduce = local_report.command(self.recording)
        self.log.explanation.environment |= self._file.facts()


def _messages_seen(recording: Recording) -> list[Message]:
    """The conversation with its system prompt, and without the old turns that no longer fitted."""
    assert recording.prompt
    if not recording.request.messages:
        return []
    messages = recording.request.with_system()
    system = list(takewhile(lambda message: message.role == "system", messages))
    return system + messages[len(system) + recording.prompt.dropped :]
