"""Whether a prompt gives the same result however it is cut into batches, at every length."""

import time
from bisect import bisect_left
from typing import Any

from tokenglass.configs.schema import Settings
from tokenglass.diagnostics import forcing
from tokenglass.diagnostics.divergence import CPU_ONLY, Divergence, figure
from tokenglass.diagnostics.doctor.exam import Check, Exam
from tokenglass.diagnostics.doctor.quality import BROKEN, COPIES, copied
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.texts import prose_tokens, random_words
from tokenglass.engine.events import Step
from tokenglass.engine.native.context import Context

_TAIL = 8  # positions compared at the end of each prefill
_CHUNK = 27  # shares no factor with any usual batch size
_SLOW_PART = 640  # tokens of the baseline that are always decoded one at a time
_ENOUGH, _SECONDS = 2304, 15  # unless -c asks for more, filling the context stops once both have passed
_LONGEST = {False: 8192, True: 1024}  # by --quick


class _Lengths:
    """One text, and its distributions when decoded token by token under the user's settings."""

    def __init__(self, exam: Exam) -> None:
        self.exam, self.limits = exam, exam.limits
        context = exam.host.context(exam.settings)
        self.batch, self.ubatch, self.window = context.batch, context.ubatch, context.model.window
        self.longest = min(context.size, context.model.trained_context or context.size, _LONGEST[exam.quick])
        self.tokens = prose_tokens(context.model.vocab, self.longest)
        self.offloaded = bool(context.model.devices)
        self.baseline: forcing.Reference = {}
        self.single = 0  # how far the baseline is token by token

    def extend(self, length: int, single: int) -> None:
        if length > len(self.baseline) or min(single, length) > self.single:
            self.decode(length, min(single, length))

    def decode(self, length: int, single: int) -> Context:
        plan = forcing.steps(self.tokens, 1, 0, single) + forcing.steps(self.tokens, 16, single, length)
        context, self.single = self.exam.host.context(self.exam.settings), single
        for step in plan:
            if step.start % 32 == 0:
                self.exam.host.progress("Decoding token by token", step.start, length)
            self.baseline |= forcing.keep(forcing.run(context, [step]))
        return context

    def one_pass(self, length: int, settings: Settings | None = None) -> Divergence:
        context = self.exam.host.context(settings or self.exam.settings)
        return forcing.compare(self.baseline, forcing.run(context, [Step(0, self.tokens[:length], _TAIL)]))

    def failure(self, good: int, bad: int) -> Result:
        """Bisect to the first bad length, and look for a setting that avoids it."""

        def wrong(length: int) -> bool:
            self.exam.host.progress(f"Bisecting: {length} tokens")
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
        cures = [
            flag for flag, v in trials.items() if not self.limits.exceeded(self.one_pass(bad, settings.changed(v)))
        ]
        summary = f"Prefill goes wrong from {first} tokens on: at {bad} it differs from token by token ({divergence})."
        advice = (
            f"Avoid it with {' or '.join(cures)}." if cures else f"Keep prompts under {first} tokens, or use -ub 1."
        )
        evidence = {"first_bad_length": first, "avoided_by": cures, **divergence.evidence(), **self.limits.evidence()}
        return Result("fail", summary, evidence, f"{advice} Report it to the backend's maintainers.")


def _lengths(exam: Exam) -> _Lengths:
    return exam.once("lengths", lambda: _Lengths(exam))


def boundaries(exam: Exam) -> Result:
    text = _lengths(exam)
    # One token past an edge runs a full batch and then one token, so it covers the edge itself.
    edges = {edge + by for edge in (text.ubatch, text.batch, text.window) for by in ((1,) if exam.quick else (-1, 1))}
    lengths = sorted(n for n in {9, 40, 130, *edges} if 2 <= n <= text.longest)
    text.extend(lengths[-1], 48 if exam.quick else _SLOW_PART)
    worst = Divergence()
    for index, length in enumerate(lengths):
        exam.host.progress("Prefilling around the boundaries", index, len(lengths))
        divergence = text.one_pass(length)
        if text.limits.exceeded(divergence):
            text.extend(length, length)
            if text.limits.exceeded(text.one_pass(length)):
                return text.failure(1, length)
        worst = max(worst, divergence, key=lambda each: each.mean)
    evidence = {"lengths": lengths, "token_by_token_to": text.single, **worst.evidence(), **text.limits.evidence()}
    return Result("pass", f"One-pass prefill agrees at {len(lengths)} lengths up to {lengths[-1]} ({worst}).", evidence)


def chunked(exam: Exam) -> Result:
    text = _lengths(exam)
    length = min(text.longest, 48 if exam.quick else 320)
    text.extend(length, length)
    rows = forcing.run(exam.host.context(exam.settings), forcing.steps(text.tokens, _CHUNK, 0, length))
    divergence = forcing.compare(text.baseline, rows)
    evidence = {"chunk": _CHUNK, **divergence.evidence(), **text.limits.evidence()}
    if text.limits.exceeded(divergence):
        evidence["first_bad_length"] = first = (text.limits.first(divergence) or 0) + 1
        summary = f"Prefill in chunks differs from token by token from {first} tokens on ({divergence})."
        return Result("fail", summary, evidence, "Try -fa off, then --device none, then -ub 1.")
    return Result("pass", f"Prefill in chunks of {_CHUNK} agrees over {length} tokens ({divergence}).", evidence)


def _copies_here(context: Context, *, singly: bool = False) -> float:
    """The copy probe at the end of what the cache holds, which is then put back."""
    words, length = random_words(context.model.vocab, 16, seed=1), len(context.tokens)
    share = copied(context, words, words, singly=singly)
    context.seek(length)
    return share


def long(exam: Exam) -> Result:
    """Too long to decode token by token, so only the end of each batch is decoded again that way."""
    text = _lengths(exam)
    context = exam.host.context(exam.settings)
    if context.model.recurrent:
        return _long_without_rewinding(text)
    stride, end = max(text.batch, 256), text.longest - 32
    context.prefill(text.tokens[:8], 0)
    shares, worst = {8: _copies_here(context)}, Divergence()
    deadline = time.monotonic() + _SECONDS
    for start in range(0, end, stride):
        if exam.settings.context is None and time.monotonic() > deadline:
            end = min(end, max(start, _ENOUGH))
        if start >= end:
            break
        exam.host.progress("Filling the context", start, end)
        stop = min(start + stride, end)
        batched = forcing.keep(forcing.run(context, [Step(start, text.tokens[start:stop], _TAIL)]))
        again = forcing.steps(text.tokens, 1, max(start, stop - _TAIL), stop)
        divergence = forcing.compare(batched, forcing.run(context, again))
        shares[stop], worst = _copies_here(context), max(worst, divergence, key=lambda each: each.mean)
        if text.limits.exceeded(divergence) or (shares[8] >= COPIES and shares[stop] < BROKEN):
            return _confirm(text, stop, shares)
    evidence = {"copied_at": {str(at): figure(share) for at, share in shares.items()}, **worst.evidence()}
    return Result("pass", f"Prefill stays right up to {end} tokens ({worst}).", evidence | text.limits.evidence())


def _long_without_rewinding(text: _Lengths) -> Result:
    """Two whole passes, the second with the end of each batch token by token."""
    exam, stride = text.exam, max(text.batch, 256)
    end = text.longest if exam.settings.context else min(text.longest, _ENOUGH)
    edges = [(start, min(start + stride, end)) for start in range(0, end - _TAIL, stride)]
    batches = [Step(start, text.tokens[start:stop], _TAIL) for start, stop in edges]
    batched = forcing.keep(forcing.run(exam.host.context(exam.settings), batches))
    context, worst = exam.host.context(exam.settings), Divergence()
    for start, stop in edges:
        exam.host.progress("Filling the context", start, end)
        plan = [Step(start, text.tokens[start : stop - _TAIL], 0), *forcing.steps(text.tokens, 1, stop - _TAIL, stop)]
        divergence = forcing.compare(batched, forcing.run(context, plan))
        if text.limits.exceeded(divergence):
            return _confirm(text, stop, {8: 0})
        worst = max(worst, divergence, key=lambda each: each.mean)
    return Result(
        "pass", f"Prefill stays right up to {end} tokens ({worst}).", worst.evidence() | text.limits.evidence()
    )


def _confirm(text: _Lengths, length: int, shares: dict[int, float]) -> Result:
    exam = text.exam
    context = text.decode(length, length)
    if shares[8] < COPIES or _copies_here(context, singly=True) >= BROKEN:
        if text.limits.exceeded(text.one_pass(length)):
            return text.failure(1, length)
        summary = f"One comparison at {length} tokens was above the noise, and a full one did not confirm it."
        return Result("warn", summary, text.limits.evidence(), "Run the check again with -fa off.")

    def collapsed(at: int, settings: Settings = exam.settings) -> bool:
        context = exam.host.context(settings)
        context.prefill(text.tokens[:at], 0)
        return _copies_here(context) < BROKEN

    first = bisect_left(range(length), True, lo=max(at for at in shares if at < length) + 1, key=collapsed)
    everywhere = collapsed(length, exam.reference)
    advice = "The CPU reference does too: suspect the file's RoPE or context metadata, or the build. Lower -c."
    summary = f"From about {first} tokens on, the model cannot repeat the last 16 words, however they are batched."
    evidence = {"first_bad_length": first, "on_the_reference_too": everywhere}
    return Result("fail", summary, evidence, advice if everywhere else "Try -fa off, an f16 cache or --device none.")


CHECKS: dict[str, Check] = {"length.boundaries": boundaries, "length.chunked": chunked, "length.long": long}
