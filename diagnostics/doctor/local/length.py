"""Checks that a prompt gives the same logits however it is cut into batches, at every length."""

import time
from bisect import bisect_left
from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import CPU_ONLY, Divergence, figure
from tokenglass.diagnostics.compare.reference import Scores
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.local.quality import BROKEN_SHARE, HEALTHY_SHARE, copied_share, quote_keys
from tokenglass.diagnostics.doctor.result import Result, group
from tokenglass.diagnostics.tokens.texts import prose_tokens, random_words
from tokenglass.engine.events import Step
from tokenglass.engine.worker.sequence import Sequence

# All lengths are in tokens.
_LONGEST = 8192
_QUICK_LONGEST = 1024
_COMPARED_POSITIONS = 8  # at the end of each prefill

# `boundaries`
_QUICK_LONGEST_BOUNDARY = 130  # past this, --quick leaves the boundaries to `long`, which needs no second pass
_FIXED_LENGTHS = (9, 40, _QUICK_LONGEST_BOUNDARY)
_TOKEN_BY_TOKEN = 640  # how much of the baseline is decoded so, unless a result is in doubt
_QUICK_TOKEN_BY_TOKEN = 48
_BASELINE_BATCH = 16  # for the rest of it
_PROGRESS_INTERVAL = 32

# `chunked`
_CHUNK = 27  # shares no factor with any usual batch size
_CHUNKED_LENGTH = 320
_QUICK_CHUNKED_LENGTH = 48

# `long`
_SMALLEST_FILL = 256  # the context is filled a batch at a time, or this much at a time if that is more
_ENOUGH_TOKENS = 2304  # without -c, filling stops once both this length and this time have passed
_ENOUGH_SECONDS = 15
_COPIED_WORDS = 16
_CONTROL_LENGTH = 8  # where the model shows whether it can copy at all


class _PrefillTest:
    """One long text, and its baseline: the distributions when it is decoded token by token with the user's settings."""

    def __init__(self, exam: Exam) -> None:
        self.exam = exam
        self.limits = exam.limits
        with exam.lab.sequence(exam.settings) as sequence:
            model = sequence.model
            self.batch = sequence.batch
            self.ubatch = sequence.ubatch
            self.window = model.window
            self.offloaded = bool(model.devices)
            self.recurrent = model.recurrent
            trained_length = model.trained_context or sequence.size
            self.longest = min(sequence.size, trained_length, _QUICK_LONGEST if exam.quick else _LONGEST)
            self.tokens = prose_tokens(sequence.vocab, self.longest)
        self.baseline = Scores("token by token", {})
        self.token_by_token_to = 0  # beyond this length, the baseline comes from small batches

    def extend_baseline(self, length: int, *, token_by_token_to: int) -> None:
        """Decode the baseline again, unless it already reaches both of these lengths."""
        token_by_token_to = min(token_by_token_to, length)
        if length > len(self.baseline.tops) or token_by_token_to > self.token_by_token_to:
            with self.exam.lab.sequence(self.exam.settings) as sequence:
                self.decode_baseline(sequence, length, token_by_token_to=token_by_token_to)

    def decode_baseline(self, sequence: Sequence, length: int, *, token_by_token_to: int) -> None:
        """Decode the first `length` tokens in an empty context, and keep their distributions."""
        self.token_by_token_to = token_by_token_to
        steps = forcing.steps(self.tokens, size=1, end=token_by_token_to)
        steps += forcing.steps(self.tokens, _BASELINE_BATCH, start=token_by_token_to, end=length)
        for step in steps:
            if step.start % _PROGRESS_INTERVAL == 0:
                self.exam.lab.progress("Decoding token by token", step.start, length)
            scores = forcing.keep_likeliest(self.baseline.name, forcing.run(sequence, [step]))
            self.baseline.tops.update(scores.tops)

    def one_pass(self, length: int, settings: Settings | None = None) -> Divergence:
        """Prefill `length` tokens at once in a new context, and compare the last positions with the baseline."""
        prefill = Step(0, self.tokens[:length], _COMPARED_POSITIONS)
        rows = forcing.run_on_new_context(self.exam.lab, settings or self.exam.settings, [prefill])
        return forcing.compare(self.baseline, rows)


def _prefill_test(exam: Exam) -> _PrefillTest:
    return exam.once("prefill test", lambda: _PrefillTest(exam))


def boundaries(exam: Exam) -> Result:
    """Prefills prompts that end around the micro-batch, the batch and the sliding window.

    Fails if one differs from decoding token by token by more than noise, and bisects to the first such length.
    """
    test = _prefill_test(exam)
    lengths = _boundary_lengths(test)
    test.extend_baseline(lengths[-1], token_by_token_to=_QUICK_TOKEN_BY_TOKEN if exam.quick else _TOKEN_BY_TOKEN)
    divergences = []
    for index, length in enumerate(lengths):
        exam.lab.progress("Prefilling around the boundaries", index, len(lengths))
        divergence = test.one_pass(length)
        divergences.append(divergence)
        if test.limits.exceeded(divergence):
            test.extend_baseline(length, token_by_token_to=length)  # its small batches may be what is wrong
            if test.limits.exceeded(test.one_pass(length)):
                return _wrong_prefill(test, length)

    worst = max(divergences)
    evidence = {
        "lengths": lengths,
        "token_by_token_to": test.token_by_token_to,
        **worst.evidence(),
        **test.limits.evidence(),
    }
    return Result("pass", f"One-pass prefill agrees at {len(lengths)} lengths up to {lengths[-1]} ({worst}).", evidence)


def _boundary_lengths(test: _PrefillTest) -> list[int]:
    """The lengths of prompt to try, shortest first."""
    quick = test.exam.quick
    lengths = set(_FIXED_LENGTHS)
    for boundary in (test.ubatch, test.batch, test.window):
        lengths.add(boundary + 1)  # this runs a full batch and then one token, so it covers the boundary itself
        if not quick:
            lengths.add(boundary - 1)
    longest = min(test.longest, _QUICK_LONGEST_BOUNDARY) if quick else test.longest
    return sorted(length for length in lengths if 2 <= length <= longest)


def _wrong_prefill(test: _PrefillTest, bad_length: int) -> Result:
    """The failure for a prefill of this length, with the shortest that goes wrong and the flags that avoid it."""

    def goes_wrong(length: int) -> bool:
        test.exam.lab.progress(f"Bisecting: {length} tokens")
        divergence = test.one_pass(length)
        # At the first bad length only the last position is wrong, which `exceeded` may forgive as an outlier.
        return divergence.worst > test.limits.token or test.limits.exceeded(divergence)

    first_bad = bisect_left(range(bad_length), True, lo=2, key=goes_wrong)  # one token is no batch
    divergence = test.one_pass(bad_length)
    cures = _flags_that_cure(test, first_bad, bad_length)

    summary = (
        f"Prefill goes wrong from {first_bad} tokens on: at {bad_length} it differs from token by token ({divergence})."
    )
    advice = f"Keep prompts under {first_bad} tokens, or use -ub 1."
    if cures:
        advice = f"Avoid it with {' or '.join(cures)}."
    evidence = {"first_bad_length": first_bad, "avoided_by": cures, **divergence.evidence(), **test.limits.evidence()}
    return Result("fail", summary, evidence, f"{advice} Report it to the backend's maintainers.")


def _flags_that_cure(test: _PrefillTest, first_bad: int, bad_length: int) -> list[str]:
    """Try a smaller micro-batch, no flash attention and no device. Returns those that make the prefill right."""
    settings = test.exam.settings
    ubatch = _power_of_two_below(min(first_bad, test.ubatch))
    trials: dict[str, dict[str, Any]] = {f"-ub {ubatch}": {"ubatch": ubatch}}
    if settings.flash_attn != "off":
        trials["-fa off"] = {"flash_attn": "off", "cache_type_v": "f16"}
    if test.offloaded:
        trials["--device none"] = CPU_ONLY

    cures = []
    for flag, changes in trials.items():
        divergence = test.one_pass(bad_length, settings.changed(changes))
        if not test.limits.exceeded(divergence):
            cures.append(flag)
    return cures


def _power_of_two_below(number: int) -> int:
    """The largest power of two that is less than the number, and at least 1."""
    power = 1
    while 2 * power < number:
        power *= 2
    return power


def chunked(exam: Exam) -> Result:
    """Prefills in chunks of an odd size. Fails if that differs from decoding token by token by more than noise."""
    test = _prefill_test(exam)
    length = min(test.longest, _QUICK_CHUNKED_LENGTH if exam.quick else _CHUNKED_LENGTH)
    test.extend_baseline(length, token_by_token_to=length)
    rows = forcing.run_on_new_context(exam.lab, exam.settings, forcing.steps(test.tokens, _CHUNK, end=length))
    divergence = forcing.compare(test.baseline, rows)
    evidence = {"chunk": _CHUNK, **divergence.evidence(), **test.limits.evidence()}
    if not test.limits.exceeded(divergence):
        return Result("pass", f"Prefill in chunks of {_CHUNK} agrees over {length} tokens ({divergence}).", evidence)

    first_position = test.limits.first(divergence) or 0
    first_bad = first_position + 1
    evidence["first_bad_length"] = first_bad
    summary = f"Prefill in chunks differs from token by token from {first_bad} tokens on ({divergence})."
    return Result("fail", summary, evidence, "Try -fa off, then --device none, then -ub 1.")


def long(exam: Exam) -> Result:
    """Fills the context a batch at a time, and decodes only the end of each batch again token by token.

    Fails if the two differ and a full baseline confirms it, and warns if it does not. It also fails if the model loses
    its ability to copy as the context grows, which shows a fault that is the same in every batch shape.
    """
    test = _prefill_test(exam)
    batches = _fill_twice(test) if test.recurrent else _fill_and_rewind(test)
    divergences = []
    with closing(batches):
        for length, divergence, copy_shares in batches:
            stopped_copying = _can_copy(copy_shares) and copy_shares[length] < BROKEN_SHARE
            if test.limits.exceeded(divergence) or stopped_copying:
                return _investigate(test, length, copy_shares)
            divergences.append(divergence)

    worst = max(divergences)
    evidence = worst.evidence() | test.limits.evidence()
    if copy_shares:
        copied_at = {str(filled): figure(share) for filled, share in copy_shares.items()}
        evidence = {"copied_at": copied_at, **evidence}
    return Result("pass", f"Prefill stays right up to {length} tokens ({worst}).", evidence)


def _fill_spans(test: _PrefillTest, end: int) -> list[tuple[int, int]]:
    """Where each call that fills the context starts and stops.

    With --quick, calls also stop just past the boundaries that `boundaries` leaves out.
    """
    stops = {0}
    if test.exam.quick:
        for boundary in (test.ubatch, test.window):
            if boundary >= _QUICK_LONGEST_BOUNDARY and boundary + 1 < end - _COMPARED_POSITIONS:
                stops.add(boundary + 1)
    call_size = max(test.batch, _SMALLEST_FILL)
    starts: list[int] = []
    for start, stop in pairwise([*sorted(stops), end]):
        starts += range(start, stop, call_size)
    return list(pairwise([*starts, end]))


class _Filled(NamedTuple):
    """What is known once a batch has filled the context to `length`."""

    length: int
    divergence: Divergence  # of that batch's end
    copy_shares: dict[int, float]  # how well the model copies at each length so far; a recurrent model has none


def _fill_and_rewind(test: _PrefillTest) -> Generator[_Filled, None, None]:
    """Fill the context, rewinding after each batch to decode its end again."""
    exam = test.exam
    end = test.longest - 2 * _COPIED_WORDS  # the words are shown and then repeated
    with exam.lab.sequence(exam.settings) as sequence:
        sequence.prefill(test.tokens[:_CONTROL_LENGTH], outputs=0)
        copy_shares = {_CONTROL_LENGTH: _copy_share_here(sequence)}
        deadline = time.monotonic() + _ENOUGH_SECONDS
        for start, planned_stop in _fill_spans(test, end):
            if exam.settings.context is None and time.monotonic() > deadline:
                end = min(end, max(start, _ENOUGH_TOKENS))
            stop = min(planned_stop, end)
            if stop <= start:
                break
            exam.lab.progress("Filling the context", start, end)
            batch = Step(start, test.tokens[start:stop], _COMPARED_POSITIONS)
            batched = forcing.keep_likeliest("one batch", forcing.run(sequence, [batch]))
            single_tokens = forcing.steps(test.tokens, size=1, start=max(start, stop - _COMPARED_POSITIONS), end=stop)
            divergence = forcing.compare(batched, forcing.run(sequence, single_tokens))
            copy_shares[stop] = _copy_share_here(sequence)
            yield _Filled(stop, divergence, dict(copy_shares))


def _fill_twice(test: _PrefillTest) -> Generator[_Filled, None, None]:
    """Fill two contexts of a model that cannot rewind, the second with the end of each batch token by token."""
    exam = test.exam
    end = test.longest if exam.settings.context else min(test.longest, _ENOUGH_TOKENS)
    spans = [(start, stop) for start, stop in _fill_spans(test, end) if stop - start > _COMPARED_POSITIONS]
    batches = [Step(start, test.tokens[start:stop], _COMPARED_POSITIONS) for start, stop in spans]
    batched = forcing.keep_likeliest("one batch", forcing.run_on_new_context(exam.lab, exam.settings, batches))
    with exam.lab.sequence(exam.settings) as sequence:
        for start, stop in spans:
            exam.lab.progress("Filling the context", start, end)
            compared_from = stop - _COMPARED_POSITIONS
            shorter_batch = Step(start, test.tokens[start:compared_from], outputs=0)
            single_tokens = forcing.steps(test.tokens, size=1, start=compared_from, end=stop)
            divergence = forcing.compare(batched, forcing.run(sequence, [shorter_batch, *single_tokens]))
            yield _Filled(stop, divergence, copy_shares={})


def _copy_share_here(sequence: Sequence, *, token_by_token: bool = False) -> float:
    """How well the model repeats random words at the end of what the cache holds. The cache is then put back."""
    length = len(sequence.tokens)
    words = random_words(sequence.vocab, _COPIED_WORDS, seed=1)
    share = copied_share(sequence, words, words, token_by_token=token_by_token)
    sequence.seek(length)
    return share


def _can_copy(copy_shares: dict[int, float]) -> bool:
    """Whether the model copies well in a short context. If not, a poor copy in a long one proves nothing."""
    return copy_shares.get(_CONTROL_LENGTH, 0.0) >= HEALTHY_SHARE


def _investigate(test: _PrefillTest, length: int, copy_shares: dict[int, float]) -> Result:
    """Decode everything up to a suspect length token by token, to learn whether batching is to blame."""
    exam = test.exam
    with exam.lab.sequence(exam.settings) as sequence:
        test.decode_baseline(sequence, length, token_by_token_to=length)
        wrong_without_batches = (
            _can_copy(copy_shares) and _copy_share_here(sequence, token_by_token=True) < BROKEN_SHARE
        )
    if wrong_without_batches:
        last_good = max(filled for filled in copy_shares if filled < length)
        return _lost_copying(test, last_good, length)
    if test.limits.exceeded(test.one_pass(length)):
        return _wrong_prefill(test, length)
    summary = f"One comparison at {length} tokens was above the noise, and a full one did not confirm it."
    return Result("warn", summary, test.limits.evidence(), "Run the check again with -fa off.")


def _lost_copying(test: _PrefillTest, good_length: int, bad_length: int) -> Result:
    """The failure for a model that stops copying between two lengths, with the length at which it does."""
    exam = test.exam

    def cannot_copy(length: int, settings: Settings) -> bool:
        with exam.lab.sequence(settings) as sequence:
            sequence.prefill(test.tokens[:length], outputs=0)
            return _copy_share_here(sequence) < BROKEN_SHARE

    first_bad = bisect_left(
        range(bad_length), True, lo=good_length + 1, key=lambda length: cannot_copy(length, exam.settings)
    )
    on_the_reference_too = cannot_copy(bad_length, exam.reference_settings)
    summary = (
        f"From about {first_bad} tokens on, the model cannot repeat the last {_COPIED_WORDS} words, "
        "however they are batched."
    )
    evidence = {"first_bad_length": first_bad, "on_the_reference_too": on_the_reference_too}
    if on_the_reference_too:
        keys = quote_keys(exam, "rope.", "context_")
        advice = f"The CPU reference does too: suspect the build, or {keys}. Lower -c."
    else:
        advice = "Try -fa off, an f16 cache or --device none."
    return Result("fail", summary, evidence, advice)


FUNCTIONS = group("length", boundaries, chunked, long)
