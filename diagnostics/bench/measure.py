"""Taking one sample of one test, through the same path that a chat takes."""

from contextlib import closing
from dataclasses import dataclass, field, replace

from tokenglass.diagnostics.bench.handles import jobs
from tokenglass.diagnostics.bench.plan import Test
from tokenglass.diagnostics.bench.scenario import Scenario, words
from tokenglass.diagnostics.detectors.findings import KINDS, OF_THE_EXCHANGE
from tokenglass.diagnostics.detectors.short_reply import is_garbage
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.writer import TraceWriter
from tokenglass.engine import Backend, InputError, Listener, Message, Request, Settings, ignore
from tokenglass.engine.events import Event, Notice

CHECKED_TOKENS = 32  # generated after a prompt test's warm-up, to see whether that prefill leads to garbage
_FEWEST_TIMED_TOKENS = 2  # a decode speed needs a gap between tokens
_FEWEST_PROMPT_WORDS = 8


@dataclass
class Miss:
    """A turn of a scenario whose reply did not meet an expectation."""

    turn: int  # counted from 1
    prompt: str
    cause: str
    reply: Recording
    events: list[Event]  # of that reply, from which its trace can be written


@dataclass
class Sample:
    """The replies of one run of a test, and what the detectors and the scenario's expectations made of them."""

    replies: list[Recording] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # their kinds
    garbage: bool = False  # whether a reply is broken, so that its speed means nothing
    expectations_met: list[bool] = field(default_factory=list)  # for each turn that expects something
    misses: list[Miss] = field(default_factory=list)

    def prefill_speed(self) -> float | None:
        """The prompt tokens that were computed each second."""
        stretches = []
        for reply in self.replies:
            computed_tokens = (reply.prompt_tokens or 0) - (reply.cached_tokens or 0)
            stretches.append((computed_tokens, reply.prefill_per_second))
        return _overall_speed(stretches)

    def decode_speed(self) -> float | None:
        """The tokens that were generated each second, after each reply's first."""
        stretches = []
        for reply in self.replies:
            later_tokens = (reply.completion_tokens or 1) - 1
            stretches.append((later_tokens, reply.tokens_per_second))
        return _overall_speed(stretches)

    def add(self, reply: Recording, *, forced: bool) -> None:
        """Add a reply and its faults.

        A reply that is `forced` past its end token repeats itself and starts new turns even when all is well.
        """
        self.replies.append(reply)
        for finding in reply.faults:
            if finding.kind in OF_THE_EXCHANGE:  # it says nothing of a configuration's speed or output
                continue
            spoils_sample = is_garbage(finding.kind, reply.tokens, forced=forced)
            excused = forced and KINDS[finding.kind].excused_past_eos
            if spoils_sample or not excused:
                self.findings.append(finding.kind)
            if spoils_sample:
                self.garbage = True


def _overall_speed(stretches: list[tuple[int, float | None]]) -> float | None:
    """All tokens over all the time, given each stretch's tokens and speed. One that lacks either is left out."""
    measured = [(tokens, speed) for tokens, speed in stretches if tokens and speed]
    if not measured:
        return None
    total_tokens = sum(tokens for tokens, _ in measured)
    total_seconds = sum(tokens / speed for tokens, speed in measured)
    return total_tokens / total_seconds


def take(
    backend: Backend,
    test: Test,
    settings: Settings,
    number: int,
    *,
    warm: bool = False,
    check: bool = False,
    listener: Listener = ignore,
) -> Sample:
    """Take sample `number` of a test. Unless a seed is set, that number is it, so configurations do the same work.

    With `warm`, the prompt may come from the cache. With `check`, a prompt test generates enough to be judged.
    """
    if settings.seed in (None, -1):
        settings = settings.changed(seed=number)
    if test.scenario:
        return _run_scenario(backend, test.scenario, settings, listener, warm=warm)

    settings = settings.changed(max_tokens=_reply_length(test, check=check), ignore_eos=True, stop=())
    if not backend.remote:
        settings = settings.changed(draft="off", model_draft=None)
    to_depth, timed = _synthetic_requests(backend, test, settings, number)
    if test.n_depth and (test.n_gen or not warm):
        _record_reply(backend, to_depth, listener)  # this also cuts the last sample's tokens from the cache
    elif not warm:
        backend.reset()
    reply = _record_reply(backend, timed, listener)
    if reply.finish_reason == "context" and test.n_gen:
        raise InputError(f"{test.name} does not fit in the context: raise -c")
    sample = Sample()
    sample.add(reply, forced=True)
    return sample


def keep_trace(request: Request, events: list[Event]) -> str | None:
    """Write a finished reply's trace, and give its path.

    A benchmark does this afterwards, and only for a reply that went wrong, so that tracing costs the timing nothing.
    """
    recording = Recording(request=replace(request, settings=request.settings.changed(trace=True)))
    with closing(TraceWriter(recording)) as writer:
        for event in events:
            recording.add(event)
            writer.write(event)
    return str(recording.trace) if recording.trace else None


def _reply_length(test: Test, *, check: bool) -> int:
    if test.n_gen:
        return max(_FEWEST_TIMED_TOKENS, test.n_gen)
    return CHECKED_TOKENS if check else 1


def _record_reply(
    backend: Backend, request: Request, listener: Listener, events: list[Event] | None = None
) -> Recording:
    """Run a request. The listener gets only its notices, and `events`, if it is given, collects every event."""

    def on_event(event: Event) -> None:
        if isinstance(event, Notice):
            listener(event)
        if events is not None:
            events.append(event)

    request.scored = False  # logprobs cost a server time that a chat client would not ask for
    return record(backend, Recording(request=request), on_event)


def _synthetic_requests(backend: Backend, test: Test, settings: Settings, number: int) -> tuple[Request, Request]:
    """Make the request that fills the cache to the test's depth, and the one that is timed."""
    if not backend.remote:
        ids = backend.call(jobs.prose, settings, test.n_depth + (test.n_prompt or 1))
        to_depth = Request([], settings.changed(max_tokens=0), prompt_ids=ids[: test.n_depth])
        return to_depth, Request([], settings, prompt_ids=ids)
    # A server takes text, so lengths are near, not exact; the row has what the server counted.
    depth_text = words(words_in(test.n_depth))
    prompt_text = words(max(_FEWEST_PROMPT_WORDS, words_in(test.n_prompt)))
    whole_text = f"{depth_text} {number}. {prompt_text}".strip()  # the number keeps its prompt cache from answering
    to_depth = Request([Message("user", depth_text)], settings.changed(max_tokens=1))
    return to_depth, Request([Message("user", whole_text)], settings)


def words_in(tokens: int) -> int:
    """About how many words of the built-in prose make this many tokens."""
    return tokens * 6 // 7


def _run_scenario(
    backend: Backend, scenario: Scenario, settings: Settings, listener: Listener, *, warm: bool
) -> Sample:
    """Hold the scenario's conversation, and check each reply against its turn's expectations."""
    sample = Sample()
    messages: list[Message] = []
    for number, turn in enumerate(scenario.turn, start=1):
        starts_cold = number == 1 and not warm
        if turn.reset or starts_cold:
            backend.reset()
            messages = []
        messages.append(Message("user", turn.text))
        request = Request(list(messages), settings.changed(turn.sampling))
        events: list[Event] = []
        reply = _record_reply(backend, request, listener, events)
        messages.append(Message("assistant", reply.parts))
        sample.add(reply, forced=False)
        if turn.expects:
            cause = turn.unmet_expectation(reply)
            sample.expectations_met.append(not cause)
            if cause:
                sample.misses.append(Miss(number, turn.prompt, cause, reply, events))
    return sample
