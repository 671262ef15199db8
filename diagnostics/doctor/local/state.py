"""Whether a context that has served requests still behaves as a new one. Prompts enter by the chat's own plan."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import count

from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.reference import Rows, Scores
from tokenglass.diagnostics.doctor.local.exam import Exam, Inconclusive, Result, group
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine import Interrupted
from tokenglass.engine.events import Reading
from tokenglass.engine.worker.sequence import Sequence

Ids = list[int]
Act = Callable[[Sequence], object]
_REPLY = 5  # tokens at the end of a request that are decoded one at a time, as a reply is
_TURN = 16  # where a model that cannot rewind makes a checkpoint, as it does near the end of a prompt
_ADVICE = "State from earlier requests leaks into later ones. Avoid it with --no-reuse-context, and report it."


def _new(exam: Exam) -> AbstractContextManager[Sequence]:
    return exam.lab.sequence(exam.settings, watch="embeddings")


def _serve(sequence: Sequence, tokens: list[int], readings: list[Reading]) -> tuple[int, Rows]:
    """One request: how many tokens it found in the cache, and the distributions that a reply would be drawn from."""
    prompt, rows = tokens[:-_REPLY], []
    plan = sequence.apply(sequence.plan(prompt, boundaries=(_TURN, len(prompt) - 2)))
    for _, part, outputs in plan.prefill + forcing.steps(tokens, 1, len(plan.ids)):
        readings += [reading for batch in sequence.submit(part, outputs, "prefill")() for reading in batch.readings]
        rows += [(len(sequence.tokens) - 1, forcing.log_softmax(sequence.logits()))] if outputs else []
    return plan.keep, rows


def _fresh(exam: Exam, tokens: Ids) -> Scores:
    with _new(exam) as sequence:
        return forcing.keep("a new context", _serve(sequence, tokens, [])[1])


def judge(exam: Exam, after: str, requests: list[Ids], earlier: Ids, between: Act = lambda _: None) -> Result:
    """On one context: the `earlier` request, then each of `requests`, with `between` before each that follows one."""
    limits, fresh, divergences, readings = exam.limits, [], [], list[Reading]()
    for tokens in requests:
        fresh.append(exam.once(("fresh", exam.settings, *tokens), partial(_fresh, exam, tokens)))
    with _new(exam) as sequence:
        if earlier:
            _serve(sequence, earlier, readings)
        for index, tokens in enumerate(requests):
            if earlier or index:
                between(sequence)
            kept, rows = _serve(sequence, tokens, readings)
            divergences.append(divergence := forcing.compare(fresh[index], rows))
            evidence = {"request": index + 1, **divergence.evidence(), **limits.evidence()}
            if stale := next((reading for reading in readings if reading.fault), None):
                summary = f"After {after}, the {stale.name} input is stale: {stale.fault} ({divergence})."
                return Result("fail", summary, {**evidence, "stale_input": vars(stale)}, _ADVICE)
            if limits.exceeded(divergence):
                summary = f"After {after}, logits differ from a new context's ({divergence})."
                return Result("fail", summary, evidence, _ADVICE)
    checked, worst = sum(reading.matches is True for reading in readings), max(divergences)
    after += " (this cache cannot rewind, so it starts again)" if earlier and not kept else ""
    what = "logits and input embeddings" if checked else "logits"
    evidence = {"requests": len(requests), "inputs_checked": checked, **worst.evidence(), **limits.evidence()}
    return Result("pass", f"After {after}, {what} equal a new context's ({worst}).", evidence | {"cached": kept})


def _texts(exam: Exam, *lengths: int) -> list[list[int]]:
    vocab = exam.lab.model(exam.settings).vocab
    return [prose_tokens(vocab, length, skip=5 * index) for index, length in enumerate(lengths)]


def reset(exam: Exam) -> Result:
    lengths = (32, 40, 12, 16) if exam.quick else (48, 114, 12, 70, 30)
    return judge(exam, "a reset", _texts(exam, *lengths), [], Sequence.reset)


def rewind(exam: Exam) -> Result:
    """As regenerating does: back to the end of the prompt, then another reply."""
    text, other = _texts(exam, 32 if exam.quick else 48, 12)
    return judge(exam, "a rewind", [text], text[:-_REPLY] + other[-_REPLY:])


def edit(exam: Exam) -> Result:
    text, other = _texts(exam, *(32, 36) if exam.quick else (48, 64))
    return judge(exam, "an edit", [text], text[:20] + other[20:])


def cancel(exam: Exam) -> Result:
    text, other = _texts(exam, 32 if exam.quick else 48, 100)

    def abort(sequence: Sequence) -> None:
        """Stop a prefill from inside the graph or, where batches are too short for that, between two of them."""
        user, asked = sequence.cancelled, count()
        sequence.cancelled = lambda: next(asked) > (40 if sequence.batch > sequence.most_outputs else 0) or user()
        try:
            for _, part, outputs in sequence.apply(sequence.plan(text[:20] + other[20:])).prefill:
                sequence.decode(part, outputs)
        except Interrupted:
            sequence.cancelled = user
        else:
            raise Inconclusive("The prefill ran to its end before it could be cancelled, as it does on a device.")

    return judge(exam, "a cancel", [text], text[:20], abort)


def recall(exam: Exam) -> Result:
    """The second turn's answer can come only from the first turn's cache."""
    vocab = exam.lab.model(exam.settings).vocab
    secret = "purple walrus seven candle harbour"
    first = vocab.encode(f"User: Remember the password: {secret}.\nAssistant: I will keep it safe.", add_special=True)
    both = first + vocab.encode(f"\nUser: What was the password?\nAssistant: The password was: {secret}")
    return judge(exam, "a first turn", [both], first)


CHECKS = group("state", reset, rewind, edit, cancel, recall)
