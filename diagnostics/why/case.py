"""A recorded reply, as calls that can be made again."""

from collections.abc import Callable
from typing import Any

from tokenglass.diagnostics.compare.divergence import REFERENCE, Run
from tokenglass.diagnostics.doctor.original.handles import checks
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.replay import recorded_settings
from tokenglass.diagnostics.why.explanation import Explanation
from tokenglass.engine import Backend, InputError, Interrupted, Listener, Request, tiles
from tokenglass.engine.backend import Arguments, Value
from tokenglass.engine.events import MOVE, Done, Event, Progress, Step, prefill_steps
from tokenglass.engine.worker.handles import jobs


class Case:
    def __init__(
        self, engine: Backend, recording: Recording, listener: Listener, model: str | None, original: str | None = None
    ) -> None:
        if not recording.remote and not all(token.top for token in recording.tokens):
            raise InputError("that reply's probabilities were not recorded, so there is nothing to compare")
        self.settings = recorded_settings(engine, recording, model, same_file=True)
        assert recording.prompt and recording.prompt.ids and recording.loaded
        self.engine, self.recording, self._listener = engine, recording, listener
        self.loaded, self.prompt = recording.loaded, recording.prompt
        self.prompt_ids = recording.prompt.ids
        self.tokens = self.prompt_ids + (recording.ids or [])
        self.first = len(self.prompt_ids) - 1  # the position whose logits gave the first token
        self.crashed = recording.failure == "crashed"
        self.broke_off = self.crashed or bool(recording.done and recording.done.non_finite)
        self.last = len(self.tokens) - (1 if self.broke_off else 2)  # the last position that gave logits
        if self.last < self.first:
            raise InputError(f"that reply has no token to explain: {recording.error or 'it was stopped'}")
        self.whole_tiles = not all(image.causal for image in self.prompt.images)  # so the micro-batch cannot shrink
        self.reference = self.settings.changed(REFERENCE, **{} if self.whole_tiles else {"batch": None, "ubatch": 32})
        self.explanation, self.original = Explanation(), original
        if original:  # a wrong one is refused before the long work
            engine.call(checks.begin, self.reference, original, listener=listener)
        else:
            self.explanation.source = engine.call(jobs.source, self.settings)
        self._doing = self.stage = ""

    def doing(self, label: str) -> None:
        self._doing = f"{self.stage} {label}".strip()
        self._listener(Progress(self._doing))

    def listen(self, event: Event) -> None:
        if isinstance(event, Progress):
            label = f"{self._doing}: {event.check}" if event.check else self._doing
            self._listener(Progress(label, event.done, event.total))

    def call(self, job: Callable[[Any, *Arguments], Value], *arguments: *Arguments) -> Value:
        return self.engine.call(job, *arguments, listener=self.listen)

    def note(self, step: str) -> None:
        self.explanation.steps.append(step)

    def as_recorded(self, last: int, *, fresh: bool = False, drafts: bool = True) -> list[Step]:
        """The reply's own calls up to position `last`. On a fresh context the whole prompt is prefilled."""
        cached = 0 if fresh else self.prompt.cached or 0
        calls = [Step(b.start, b.tokens, len(b.tokens)) for b in self.recording.batches if b.phase != "prefill"]
        if not drafts:
            calls = [Step(at, self.tokens[at : at + 1], 1) for at in range(self.first + 1, last + 1)]
        prefill = prefill_steps(self.prompt_ids, cached, self.prompt.boundaries, len(self.prompt_ids))
        steps = []
        for step in (*prefill, *(call for call in calls if call.start <= last)):
            if step.start in self.recording.moves:
                steps.append(Step(step.start, [], MOVE))
            steps.append(step)
        return steps

    def regenerate(self, run: Run) -> None:
        """A crash takes the last events with it, so it is met again by sampling on with the same seed."""
        settings = run.settings.changed(max_tokens=len(self.recording.tokens) + 64)
        request = Request([], settings, prompt_ids=self.prompt_ids, boundaries=self.prompt.boundaries)
        request.moves = self.recording.moves
        request.history = run.history
        request.cached = (self.prompt.cached or 0) if run.history else 0
        for event in self.engine.generate(request):
            self.listen(event)
            if isinstance(event, Done) and event.finish_reason == "cancelled":
                raise Interrupted

    def plainly(self, last: int, size: int) -> list[Step]:
        """The same tokens in calls of `size`, with the start of the reply one token at a time."""
        tokens, single = self.tokens[: last + 1], min(last + 1, self.first + 48)
        start = tiles.whole_tiles_length(tokens, self.first)
        prompt = [Step(at, tokens[at:end], 0) for at, end in tiles.spans(tokens, size, 0, start)]
        reply = [Step(at, tokens[at:end], 1) for at, end in tiles.spans(tokens, 1, start, single)]
        rest = [(at, tokens[at : at + size]) for at in range(single, last + 1, size)]
        return prompt + reply + [Step(at, part, len(part)) for at, part in rest]
