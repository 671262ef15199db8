"""Whether a prompt gives the same result however it is cut into batches, at every length."""

import time
from bisect import bisect_left
from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from typing import Any

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import CPU_ONLY, Divergence, figure
from tokenglass.diagnostics.compare.reference import Scores
from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.diagnostics.doctor.local.quality import BROKEN, COPIES, copied, quoted
from tokenglass.diagnostics.tokens.texts import prose_tokens, random_words
from tokenglass.engine.events import Step
from tokenglass.engine.worker.sequence import Sequence

_TAIL = 8  # positions compared at the end of each prefill
_CHUNK = 27  # shares no factor with any usual batch size
_SLOW_PART = 640  # tokens of the baseline that are always decoded one at a time
_ENOUGH, _SECONDS = 2304, 15  # unless -c asks for more, filling the context stops once both have passed
_QUICK_BASELINE = 130  # past this, --quick leaves the boundaries to `long`, which needs no second pass
_LONGEST = {False: 8192, True: 1024}  # by --quick


class _Lengths:
    """One text, and its distributions when decoded token by token under the user's settings."""

    def __init__(self, exam: Exam) -> None:
        self.exam, self.limits = exam, exam.limits
        with exam.lab.sequence(exam.settings) as sequence:
            self.batch, self.ubatch, self.window = sequence.batch, sequence.ubatch, sequence.model.window
            self.longest = min(sequence.size, sequence.model.trained_context or sequence.size, _LONGEST[exam.quick])
            self.tokens = prose_tokens(sequence.vocab, self.longest)
            self.offloaded, self.recurrent = bool(sequence.model.devices), sequence.model.recurrent
        self.baseline: Scores = Scores("token by token", {})
        self.single = 0  # how far the baseline is token by token

    def spans(self, end: int) -> list[tuple[int, int]]:
        """The calls that fill the context. With --quick, they also stop just past the micro-batch and the window."""
        edges = {edge + 1 for edge in (self.ubatch, self.window) if self.exam.quick and edge >= _QUICK_BASELINE}
        starts = sorted({0, *(edge for edge in edges if edge < end - _TAIL)})
        stops = [at for start, stop in pairwise([*starts, end]) for at in range(start, stop, max(self.batch, 256))]
        return list(pairwise([*stops, end]))

    def extend(self, length: int, single: int) -> None:
        if length > len(self.baseline.tops) or min(single, length) > self.single:
            with self.exam.lab.sequence(self.exam.settings) as sequence:
                self.decode(sequence, length, min(single, length))

    def decode(self, sequence: Sequence, length: int, single: int) -> None:
        self.single = single
        for step in forcing.steps(self.tokens, 1, 0, single) + forcing.steps(self.tokens, 16, single, length):
            if step.start % 32 == 0:
                self.exam.lab.progress("Decoding token by token", step.start, length)
            self.baseline.tops.update(forcing.keep("", forcing.run(sequence, [step])).tops)

    def one_pass(self, length: int, settings: Settings | None = None) -> Divergence:
        plan = [Step(0, self.tokens[:length], _TAIL)]
        return forcing.compare(self.baseline, forcing.fresh(self.exam.lab, settings or self.exam.settings, plan))

    def failure(self, good: int, bad: int) -> Result:
        """Bisect to the first bad length, and look for a setting that avoids it."""

        def wrong(length: int) -> bool:
            self.exam.lab.progress(f"Bisecting: {length} tokens")
            divergence = self.one_pass(length)
            return divergence.worst > self.limits.token or self.limits.exceeded(divergence)

        first = bisect_left(range(bad), True, lo=good + 1, key=wrong)
        divergence, settings = self.one_pass(bad), self.exam.settings
        smaller = 1 << max(0, (min(first, self.ubatch) - 1).bit_length() - 1)
        trials: dict[str, dict[str, Any]] = {f"-ub {smaller}": {"ubatch": smaller}}
        if settings.flash_attn != "off":
            trials["-fa off"] = {"flash_attn": "off", "cache_type_v": "f16"}
        if self.offloaded:
            trials["--device none"] = CPU_ONLY
        cures = [f for f, v in trials.items() if not self.limits.exceeded(self.one_pass(bad, settings.changed(v)))]
        summary = f"Prefill goes wrong from {first} tokens on: at {bad} it differs from token by token ({divergence})."
        shorter = f"Keep prompts under {first} tokens, or use -ub 1."
        advice = f"Avoid it with {' or '.join(cures)}." if cures else shorter
        evidence = {"first_bad_length": first, "avoided_by": cures, **divergence.evidence(), **self.limits.evidence()}
        return Result("fail", summary, evidence, f"{advice} Report it to the backend's maintainers.")


def _lengths(exam: Exam) -> _Lengths:
    return exam.once("lengths", lambda: _Lengths(exam))


def boundaries(exam: Exam) -> Result:
    text = _lengths(exam)
    # One token past an edge runs a full batch and then one token, so it covers the edge itself.
    edges = {edge + by for edge in (text.ubatch, text.batch, text.window) for by in ((1,) if exam.quick else (-1, 1))}
    longest = min(text.longest, _QUICK_BASELINE) if exam.quick else text.longest
    lengths = sorted(n for n in {9, 40, _QUICK_BASELINE, *edges} if 2 <= n <= longest)
    text.extend(lengths[-1], 48 if exam.quick else _SLOW_PART)
    found = []
    for index, length in enumerate(lengths):
        exam.lab.progress("Prefilling around the boundaries", index, len(lengths))
        found.append(text.one_pass(length))
        if text.limits.exceeded(found[-1]):
            text.extend(length, length)
            if text.limits.exceeded(text.one_pass(length)):
                return text.failure(1, length)
    worst = max(found)
    evidence = {"lengths": lengths, "token_by_token_to": text.single, **worst.evidence(), **text.limits.evidence()}
    return Result("pass", f"One-pass prefill agrees at {len(lengths)} lengths up to {lengths[-1]} ({worst}).", evidence)


def chunked(exam: Exam) -> Result:
    text = _lengths(exam)
    length = min(text.longest, 48 if exam.quick else 320)
    text.extend(length, length)
    rows = forcing.fresh(exam.lab, exam.settings, forcing.steps(text.tokens, _CHUNK, 0, length))
    divergence = forcing.compare(text.baseline, rows)
    evidence = {"chunk": _CHUNK, **divergence.evidence(), **text.limits.evidence()}
    if text.limits.exceeded(divergence):
        evidence["first_bad_length"] = first = (text.limits.first(divergence) or 0) + 1
        summary = f"Prefill in chunks differs from token by token from {first} tokens on ({divergence})."
        return Result("fail", summary, evidence, "Try -fa off, then --device none, then -ub 1.")
    return Result("pass", f"Prefill in chunks of {_CHUNK} agrees over {length} tokens ({divergence}).", evidence)


def _copies_here(sequence: Sequence, *, singly: bool = False) -> float:
    """The copy probe at the end of what the cache holds, which is then put back."""
    words, length = random_words(sequence.vocab, 16, seed=1), len(sequence.tokens)
    share = copied(sequence, words, words, singly=singly)
    sequence.seek(length)
    return share


def long(exam: Exam) -> Result:
    """Too long to decode token by token, so only the end of each batch is decoded again that way."""
    text = _lengths(exam)
    end = text.longest if text.recurrent else text.longest - 32
    shares, found = {8: 0.0}, []
    with closing(_without_rewinding(text, end) if text.recurrent else _rewinding(text, end, shares)) as batches:
        for stop, divergence in batches:
            if text.limits.exceeded(divergence) or (shares[8] >= COPIES and shares[stop] < BROKEN):
                return _confirm(text, stop, shares)
            found.append(divergence)
    evidence = {} if text.recurrent else {"copied_at": {str(at): figure(share) for at, share in shares.items()}}
    summary = f"Prefill stays right up to {stop} tokens ({max(found)})."
    return Result("pass", summary, evidence | max(found).evidence() | text.limits.evidence())


def _rewinding(text: _Lengths, end: int, shares: dict[int, float]) -> Generator[tuple[int, Divergence], None, None]:
    exam = text.exam
    with exam.lab.sequence(exam.settings) as sequence:
        sequence.prefill(text.tokens[:8], 0)
        shares[8], deadline = _copies_here(sequence), time.monotonic() + _SECONDS
        for start, stop in text.spans(end):
            if exam.settings.context is None and time.monotonic() > deadline:
                end = min(end, max(start, _ENOUGH))
            if (stop := min(stop, end)) <= start:
                break
            exam.lab.progress("Filling the context", start, end)
            batched = forcing.keep("one batch", forcing.run(sequence, [Step(start, text.tokens[start:stop], _TAIL)]))
            again = forcing.steps(text.tokens, 1, max(start, stop - _TAIL), stop)
            divergence, shares[stop] = forcing.compare(batched, forcing.run(sequence, again)), _copies_here(sequence)
            yield stop, divergence


def _without_rewinding(text: _Lengths, end: int) -> Generator[tuple[int, Divergence], None, None]:
    """Two whole passes, the second with the end of each batch token by token."""
    exam = text.exam
    end = end if exam.settings.context else min(end, _ENOUGH)
    edges = [(start, stop) for start, stop in text.spans(end) if stop - start > _TAIL]
    batches = [Step(start, text.tokens[start:stop], _TAIL) for start, stop in edges]
    batched = forcing.keep("one batch", forcing.fresh(exam.lab, exam.settings, batches))
    with exam.lab.sequence(exam.settings) as sequence:
        for start, stop in edges:
            exam.lab.progress("Filling the context", start, end)
            singly = forcing.steps(text.tokens, 1, stop - _TAIL, stop)
            plan = [Step(start, text.tokens[start : stop - _TAIL], 0), *singly]
            yield stop, forcing.compare(batched, forcing.run(sequence, plan))


def _confirm(text: _Lengths, length: int, shares: dict[int, float]) -> Result:
    exam = text.exam
    with exam.lab.sequence(exam.settings) as sequence:
        text.decode(sequence, length, length)
        copies = shares[8] < COPIES or _copies_here(sequence, singly=True) >= BROKEN
    if copies:
        if text.limits.exceeded(text.one_pass(length)):
            return text.failure(1, length)
        summary = f"One comparison at {length} tokens was above the noise, and a full one did not confirm it."
        return Result("warn", summary, text.limits.evidence(), "Run the check again with -fa off.")

    def collapsed(at: int, settings: Settings = exam.settings) -> bool:
        with exam.lab.sequence(settings) as sequence:
            sequence.prefill(text.tokens[:at], 0)
            return _copies_here(sequence) < BROKEN

    first = bisect_left(range(length), True, lo=max(at for at in shares if at < length) + 1, key=collapsed)
    everywhere = collapsed(length, exam.reference)
    advice = f"The CPU reference does too: suspect the build, or {quoted(exam, 'rope.', 'context_')}. Lower -c."
    summary = f"From about {first} tokens on, the model cannot repeat the last 16 words, however they are batched."
    evidence = {"first_bad_length": first, "on_the_reference_too": everywhere}
    return Result("fail", summary, evidence, advice if everywhere else "Try -fa off, an f16 cache or --device none.")


CHECKS = group("length", boundaries, chunked, long)
