"""One sample of one test, through the same path that a chat takes."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tokenglass.diagnostics.bench.handles import jobs
from tokenglass.diagnostics.bench.plan import Test
from tokenglass.diagnostics.bench.scenario import Scenario, words
from tokenglass.diagnostics.detectors.findings import KINDS
from tokenglass.diagnostics.detectors.short_reply import is_stuck
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.writing import TraceWriter
from tokenglass.engine import Backend, InputError, Listener, Message, Request, Settings, ignore
from tokenglass.engine.events import Event, Notice

CHECKED_TOKENS = 32  # generated after a prompt test's warm-up, to see whether that prefill leads to garbage


@dataclass
class Sample:
    replies: list[Recording] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    garbage: bool = False
    expected: list[bool] = field(default_factory=list)
    missed: list[dict[str, Any]] = field(default_factory=list)

    def rate(self, *, prefill: bool) -> float | None:
        """Tokens over time, across the replies for which both are known."""
        if prefill:
            parts = [((r.prompt_tokens or 0) - (r.cached_tokens or 0), r.prefill_per_second) for r in self.replies]
        else:
            parts = [((r.completion_tokens or 1) - 1, r.tokens_per_second) for r in self.replies]
        known = [(count, rate) for count, rate in parts if count and rate]
        return sum(count for count, _ in known) / sum(count / rate for count, rate in known) if known else None

    def add(self, reply: Recording, *, forced: bool) -> None:
        """Text that is `forced` past its end repeats itself and starts new turns even when all is well."""
        self.replies.append(reply)
        for finding in reply.faults:
            kind = KINDS[finding.kind]
            excused = forced and kind.normal_past_eos
            broken = kind.spoils_benchmark and not excused
            if finding.kind == "repetition":  # a weak model repeats phrases on any configuration
                broken = is_stuck(reply.tokens)
            if broken or not excused:
                self.findings.append(finding.kind)
            self.garbage |= broken


def take(
    backend: Backend,
    test: Test,
    settings: Settings,
    number: int,
    *,
    warm: bool,
    check: bool = False,
    listener: Listener = ignore,
) -> Sample:
    """Sample `number` uses that number as its seed unless one is set, so configurations do the same work."""
    if settings.seed in (None, -1):
        settings = settings.changed(seed=number)
    if test.scenario:
        return _scenario(backend, test.scenario, settings, warm, listener)
    length = max(2, test.n_gen) if test.n_gen else CHECKED_TOKENS if check else 1
    settings = settings.changed(
        {} if backend.remote else {"draft": "off", "model_draft": None}, max_tokens=length, ignore_eos=True, stop=()
    )
    depth, whole = _prompts(backend, test, settings, number)
    if test.n_depth and (test.n_gen or not warm):  # this also cuts the last sample's tokens from the cache
        _reply(backend, depth, listener)
    elif not warm:
        backend.reset()
    reply = _reply(backend, whole, listener)
    if reply.finish_reason == "context" and test.n_gen:
        raise InputError(f"{test.name} does not fit in the context: raise -c")
    sample = Sample()
    sample.add(reply, forced=True)
    return sample


def keep_trace(request: Request, events: list[Event]) -> str | None:
    """Written afterwards, and only for a reply that went wrong, so that tracing costs the timing nothing."""
    recording = Recording(request=replace(request, settings=request.settings.changed(trace=True)))
    with closing(TraceWriter(recording)) as writer:
        for event in events:
            recording.add(event)
            writer.write(event)
    return str(recording.trace) if recording.trace else None


def _reply(backend: Backend, request: Request, listener: Listener, events: list[Event] | None = None) -> Recording:
    def hear(event: Event) -> None:
        if isinstance(event, Notice):
            listener(event)
        if events is not None:
            events.append(event)

    request.scored = False  # logprobs cost a server time that a chat client would not ask for
    return record(backend, Recording(request=request), hear)


def _prompts(backend: Backend, test: Test, settings: Settings, number: int) -> tuple[Request, Request]:
    """The request that fills the cache to the depth, and the one that is timed."""
    count = test.n_depth + (test.n_prompt or 1)
    if not backend.remote:
        ids = backend.call(jobs.prose, settings, count)
        filling = Request([], settings.changed(max_tokens=0), prompt_ids=ids[: test.n_depth])
        return filling, Request([], settings, prompt_ids=ids)
    # An endpoint takes text, so lengths are near, not exact; the row has what the server counted. The sample's
    # number keeps a server's prompt cache from answering.
    before = words(test.n_depth * 6 // 7)
    text = f"{before} {number}. {words(max(8, test.n_prompt * 6 // 7))}".strip()
    filling = Request([Message("user", before)], settings.changed(max_tokens=1))
    return filling, Request([Message("user", text)], settings)


def _scenario(backend: Backend, scenario: Scenario, settings: Settings, warm: bool, listener: Listener) -> Sample:
    sample, messages = Sample(), list[Message]()
    for index, turn in enumerate(scenario.turn):
        if turn.reset or not (index or warm):
            backend.reset()
            messages = []
        messages.append(Message("user", turn.text))
        reply = _reply(
            backend, Request(list(messages), settings.changed(turn.sampling)), listener, events := list[Event]()
        )
        messages.append(Message("assistant", reply.parts))
        sample.add(reply, forced=False)
        sample.expected += [not (cause := turn.missed(reply))] if turn.expects else []
        if turn.expects and cause:
            said = reply.text + "".join(f"{call.name}({call.arguments})" for call in reply.calls if not call.text)
            miss = {"turn": index + 1, "prompt": turn.prompt[:200], "cause": cause, "reply": said[:1000]}
            sample.missed.append(miss | {"trace": partial(keep_trace, reply.request, events)})
    return sample
