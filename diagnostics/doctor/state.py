"""Whether a context that has served requests still behaves as a new one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count

from tokenglass.diagnostics import forcing
from tokenglass.diagnostics.divergence import Divergence
from tokenglass.diagnostics.doctor.exam import Check, Exam
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.texts import prose_tokens
from tokenglass.engine import watch
from tokenglass.engine.events import Reading
from tokenglass.engine.native.context import MOST_OUTPUTS, Cancelled, Context
from tokenglass.engine.native.graph import Floats

_REPLY = 5  # tokens at the end of a request that are decoded one at a time, as a reply is
_ADVICE = "State from earlier requests leaks into later ones. Avoid it with --no-reuse-context, and report it."


class _Session:
    """A new context that serves requests the way the chat does, and notes its embedding-path input."""

    def __init__(self, exam: Exam) -> None:
        self.context = exam.host.context(exam.settings, tap=watch.needs_tap(exam.header, "embeddings"))
        self._watch = watch.Watch(self.context, "embeddings")
        self.readings: list[Reading] = []
        self.rewound = True

    def serve(self, tokens: list[int], cached: int = 0) -> Iterator[tuple[int, Floats]]:
        context, prompt = self.context, len(tokens) - _REPLY
        self.rewound &= context.rewind(cached) and len(context.tokens) == cached
        while (at := len(context.tokens)) < len(tokens):
            part = tokens[at : min(at + context.batch, prompt)] or tokens[at : at + 1]
            batches = self._watch.decode(part, 1, 0, "prefill")
            self.readings += [reading for batch in batches for reading in batch.readings]
            yield len(context.tokens) - 1, forcing.log_softmax(context.logits())

    def finish(self, tokens: list[int], cached: int = 0) -> None:
        for _ in self.serve(tokens, cached):
            pass


Scene = Callable[[_Session, int], int]  # prepares the used context for request N; returns the tokens to keep


def _judge(exam: Exam, after: str, requests: list[list[int]], prepare: Scene) -> Result:
    limits, worst = exam.limits, Divergence()
    fresh = [forcing.keep(_Session(exam).serve(tokens)) for tokens in requests]
    session = _Session(exam)
    for index, tokens in enumerate(requests):
        divergence = forcing.compare(fresh[index], session.serve(tokens, prepare(session, index)))
        evidence = {"request": index + 1, **divergence.evidence(), **limits.evidence()}
        if stale := next((reading for reading in session.readings if reading.fault), None):
            summary = f"After {after}, the {stale.name} input is stale: {stale.fault} ({divergence})."
            return Result("fail", summary, {**evidence, "stale_input": vars(stale)}, _ADVICE)
        if limits.exceeded(divergence):
            return Result(
                "fail", f"After {after}, logits differ from a new context's ({divergence}).", evidence, _ADVICE
            )
        worst = max(worst, divergence, key=lambda each: each.mean)
    checked = sum(reading.matches is True for reading in session.readings)
    after += "" if session.rewound else " (this cache cannot rewind, so it starts again)"
    what = "logits and input embeddings" if checked else "logits"
    evidence = {"requests": len(requests), "inputs_checked": checked, **worst.evidence(), **limits.evidence()}
    return Result("pass", f"After {after}, {what} equal a new context's ({worst}).", evidence)


def _texts(exam: Exam, *lengths: int) -> list[list[int]]:
    vocab = exam.host.model(exam.settings).vocab
    return [prose_tokens(vocab, length, skip=5 * index) for index, length in enumerate(lengths)]


def reset(exam: Exam) -> Result:
    def prepare(session: _Session, index: int) -> int:
        if index:
            session.context.reset()
        return 0

    lengths = (24, 40, 12, 16, 24) if exam.quick else (48, 114, 12, 70, 30)
    return _judge(exam, "a reset", _texts(exam, *lengths), prepare)


def rewind(exam: Exam) -> Result:
    """As regenerating does: back to the end of the prompt, then another reply."""
    text, other = _texts(exam, 48, 12)

    def prepare(session: _Session, _: int) -> int:
        session.finish(text[:-_REPLY] + other[-_REPLY:])
        return len(text) - _REPLY - 1

    return _judge(exam, "a rewind", [text], prepare)


def edit(exam: Exam) -> Result:
    text, other = _texts(exam, 48, 64)

    def prepare(session: _Session, _: int) -> int:
        session.finish(text[:20] + other[20:])
        return 20

    return _judge(exam, "an edit", [text], prepare)


def _abort(context: Context, tokens: list[int]) -> None:
    """Stop a prefill from inside the graph or, where batches are too short for that, between two of them."""
    user, asked = context.cancelled, count()
    context.cancelled = lambda: next(asked) > (40 if context.batch > MOST_OUTPUTS else 0) or user()
    with suppress(Cancelled):
        context.prefill(tokens)
    context.cancelled = user


def cancel(exam: Exam) -> Result:
    text, other = _texts(exam, 48, 100)

    def prepare(session: _Session, _: int) -> int:
        session.finish(text[:20])
        _abort(session.context, other[20:])
        return min(20, len(session.context.tokens))

    return _judge(exam, "a cancel", [text], prepare)


def recall(exam: Exam) -> Result:
    """The second turn's answer can come only from the first turn's cache."""
    vocab = exam.host.model(exam.settings).vocab
    secret = "purple walrus seven candle harbour"
    first = vocab.encode(f"User: Remember the password: {secret}.\nAssistant: I will keep it safe.", add_special=True)
    both = first + vocab.encode(f"\nUser: What was the password?\nAssistant: The password was: {secret}")

    def prepare(session: _Session, _: int) -> int:
        session.finish(first)
        return len(first)

    return _judge(exam, "a first turn", [both], prepare)


CHECKS: dict[str, Check] = {f"state.{check.__name__}": check for check in (reset, rewind, edit, cancel, recall)}
