"""Checks that a context which has served requests still behaves as a new one.

A request here is a list of tokens: a prompt, which enters the cache by the chat's own plan, and then a short reply.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.reference import Scores
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine import Interrupted
from tokenglass.engine.events import InputReading
from tokenglass.engine.worker.sequence import Floats, Sequence

_REPLY_TOKENS = 5  # at the end of a request; they are decoded one at a time, as a reply is
_CHECKPOINT_AT = 16  # where a model that cannot rewind makes a checkpoint, as it also does near the end of a prompt
_SHARED_PREFIX = 20  # tokens that an edited or cancelled prompt has in common with the request
_SENTENCES_APART = 5  # how far apart in the corpus two texts begin
_POLLS_BEFORE_CANCEL = 40  # enough to be inside the graph, which keeps asking whether it is cancelled

_STATE_LEAKS = "State from earlier requests leaks into later ones. Avoid it with --no-reuse-context, and report it."


@dataclass
class _Response:
    """What a context did with one request."""

    cached: int  # how many tokens of the prompt it found in the cache
    rows: list[tuple[int, Floats]] = field(default_factory=list)  # the distributions that a reply is drawn from
    readings: list[InputReading] = field(default_factory=list)  # of the input embeddings


def _new_context(exam: Exam) -> AbstractContextManager[Sequence]:
    return exam.lab.sequence(exam.settings, watch="embeddings")


def _serve(sequence: Sequence, request: list[int]) -> _Response:
    """Prefill a request's prompt, keeping what the cache already holds of it, and then decode its reply."""
    prompt = request[:-_REPLY_TOKENS]
    plan = sequence.plan(prompt, boundaries=(_CHECKPOINT_AT, len(prompt) - 2))
    plan = sequence.apply(plan)
    reply_steps = forcing.steps(request, size=1, start=len(plan.ids))

    response = _Response(cached=plan.keep)
    for step in plan.prefill + reply_steps:
        finish = sequence.submit(step.tokens, step.outputs, "prefill")
        for batch in finish():
            response.readings += batch.readings
        if step.outputs:
            position = len(sequence.tokens) - 1
            response.rows.append((position, forcing.log_softmax(sequence.logits())))
    return response


def _in_new_context(exam: Exam, request: list[int]) -> Scores:
    with _new_context(exam) as sequence:
        return forcing.keep_likeliest("a new context", _serve(sequence, request).rows)


def compare_with_new_context(
    exam: Exam,
    history: str,
    requests: list[list[int]],
    *,
    earlier: list[int] | None = None,
    between: Callable[[Sequence], None] | None = None,
) -> Result:
    """Serve requests on one context. Fails if an input is stale, or if the logits differ from a new context's.

    The `earlier` request is served first, and is not compared. `between` acts on the context between each request and
    the next. `history` says in the summary what the context went through, such as "a reset".
    """
    limits = exam.limits
    expected = []
    for request in requests:
        key = ("new context", exam.settings, *request)
        expected.append(exam.once(key, partial(_in_new_context, exam, request)))

    divergences = []
    readings: list[InputReading] = []
    with _new_context(exam) as sequence:
        if earlier:
            readings += _serve(sequence, earlier).readings
        for index, request in enumerate(requests):
            if between and (earlier or index > 0):
                between(sequence)
            response = _serve(sequence, request)
            readings += response.readings
            divergence = forcing.compare(expected[index], response.rows)
            divergences.append(divergence)

            evidence = {"request": index + 1, **divergence.evidence(), **limits.evidence()}
            stale = next((reading for reading in readings if reading.fault), None)
            if stale:
                summary = f"After {history}, the {stale.name} input is stale: {stale.fault} ({divergence})."
                return Result("fail", summary, {**evidence, "stale_input": vars(stale)}, _STATE_LEAKS)
            if limits.exceeded(divergence):
                summary = f"After {history}, logits differ from a new context's ({divergence})."
                return Result("fail", summary, evidence, _STATE_LEAKS)

    inputs_checked = len([reading for reading in readings if reading.matches])
    worst = max(divergences)
    if earlier and not response.cached:
        history += " (this cache cannot rewind, so it starts again)"
    compared = "logits and input embeddings" if inputs_checked else "logits"
    evidence = {
        "requests": len(requests),
        "inputs_checked": inputs_checked,
        **worst.evidence(),
        **limits.evidence(),
        "cached": response.cached,
    }
    return Result("pass", f"After {history}, {compared} equal a new context's ({worst}).", evidence)


def _different_texts(exam: Exam, lengths: list[int]) -> list[list[int]]:
    """Prose of each of these lengths in tokens, from a different part of the corpus each time."""
    vocab = exam.lab.model(exam.settings).vocab
    return [prose_tokens(vocab, length, skip=_SENTENCES_APART * index) for index, length in enumerate(lengths)]


def reset(exam: Exam) -> Result:
    """Serves longer and shorter requests, with a reset between them. Fails if one differs from a new context's."""
    lengths = [32, 40, 12, 16] if exam.quick else [48, 114, 12, 70, 30]
    return compare_with_new_context(exam, "a reset", _different_texts(exam, lengths), between=Sequence.reset)


def rewind(exam: Exam) -> Result:
    """Goes back to the end of a prompt for another reply, as regenerating does.

    Fails if that reply differs from a new context's.
    """
    lengths = [32, 12] if exam.quick else [48, 12]
    request, other = _different_texts(exam, lengths)
    with_other_reply = request[:-_REPLY_TOKENS] + other[-_REPLY_TOKENS:]
    return compare_with_new_context(exam, "a rewind", [request], earlier=with_other_reply)


def edit(exam: Exam) -> Result:
    """Changes the end of a prompt that has been served. Fails if the reply then differs from a new context's."""
    lengths = [32, 36] if exam.quick else [48, 64]
    request, other = _different_texts(exam, lengths)
    before_the_edit = request[:_SHARED_PREFIX] + other[_SHARED_PREFIX:]
    return compare_with_new_context(exam, "an edit", [request], earlier=before_the_edit)


def cancel(exam: Exam) -> Result:
    """Cancels a prefill part of the way through. Fails if the next request differs from a new context's."""
    lengths = [32, 100] if exam.quick else [48, 100]
    request, other = _different_texts(exam, lengths)
    prefix = request[:_SHARED_PREFIX]
    cancel_a_prefill = partial(_cancel_prefill, prompt=prefix + other[_SHARED_PREFIX:])
    return compare_with_new_context(exam, "a cancel", [request], earlier=prefix, between=cancel_a_prefill)


def _cancel_prefill(sequence: Sequence, prompt: list[int]) -> None:
    """Begin a prefill, and stop it from inside the graph or, where batches are too short for that, between two."""
    user_cancelled = sequence.cancelled
    polls_allowed = _POLLS_BEFORE_CANCEL if sequence.batch > sequence.most_outputs else 0
    polls = 0

    def cancelled() -> bool:
        nonlocal polls
        if polls > polls_allowed:
            return True
        polls += 1
        return user_cancelled()

    sequence.cancelled = cancelled
    try:
        plan = sequence.apply(sequence.plan(prompt))
        for step in plan.prefill:
            sequence.decode(step.tokens, step.outputs)
    except Interrupted:
        sequence.cancelled = user_cancelled
    else:
        raise Inconclusive("The prefill ran to its end before it could be cancelled, as it does on a device.")


def recall(exam: Exam) -> Result:
    """Serves a second turn whose answer can come only from the first turn's cache.

    Fails if it differs from the same two turns in a new context.
    """
    vocab = exam.lab.model(exam.settings).vocab
    password = "purple walrus seven candle harbour"
    first_turn = f"User: Remember the password: {password}.\nAssistant: I will keep it safe."
    second_turn = f"\nUser: What was the password?\nAssistant: The password was: {password}"
    first_ids = vocab.encode(first_turn, add_special=True)
    both_ids = first_ids + vocab.encode(second_turn)
    return compare_with_new_context(exam, "a first turn", [both_ids], earlier=first_ids)


FUNCTIONS = group("state", reset, rewind, edit, cancel, recall)
