"""Whether the local runtime computed a reply wrongly, and if so from which setting, token and layer."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenglass.diagnostics.compare.divergence import Divergence, Limits, Run, expected_loss, figure
from tokenglass.diagnostics.compare.handles import forcing, trials
from tokenglass.diagnostics.compare.reference import Scores
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects import runtime_changes
from tokenglass.diagnostics.why.subjects.recorded_calls import SMALL_BATCH, RecordedCalls
from tokenglass.diagnostics.why.subjects.runtime_changes import AS_RECORDED, RuntimeChange
from tokenglass.diagnostics.why.subjects.subject import Comparison, Cure, Diagnosis
from tokenglass.engine import Backend, Crashed, Interrupted, Request
from tokenglass.engine.backend import Arguments, Value
from tokenglass.engine.events import Done
from tokenglass.engine.system.machine import usable_cores
from tokenglass.engine.worker.handles import jobs

_TOKENS_PAST_THE_FAULT = 12  # that each replay runs
_TOKENS_PAST_A_CRASH = 64  # a crash takes the last events with it
_WORST_TOKEN_PER_MEAN_LOSS = 6  # of a quantised cache


class Replays:
    """Compares the recorded probabilities with the CPU reference's, and then replays the calls with changes."""

    def __init__(self, engine: Backend, calls: RecordedCalls, log: Log) -> None:
        self.reference_settings = calls.reference_settings
        self._engine = engine
        self._calls = calls
        self._log = log
        self._stale_input = next((fault for fault in calls.recording.faults if fault.kind == "stale_input"), None)
        self._batch_size = SMALL_BATCH  # of the reference
        self._last = calls.last  # the last position that is run
        self._reference = Scores("", {})
        self._limits = Limits.least()

    def _call(self, job: Callable[[Any, *Arguments], Value], *arguments: *Arguments) -> Value:
        return self._engine.call(job, *arguments, listener=self._log.listen)

    # Comparing

    def compare(self, lossy_cache: dict[str, str]) -> Comparison:
        self._log.doing("Measuring the noise floor")
        rounding = self._call(forcing.limits, self.reference_settings)
        self._limits = _allowing_loss(rounding, expected_loss(self._calls.settings))
        divergence = self._compare_recording()
        if divergence and self._calls.recording.faults and not self._limits.exceeded(divergence):
            divergence = self._compare_token_by_token()
        if any(math.isnan(top.logprobs[0]) for top in self._reference.tops.values()):
            return Comparison(None, "The CPU reference's own logits are not finite.", went_wrong=True)
        if divergence is None:
            return Comparison(False, "The engine failed before its first token, and the CPU reference does not.")

        self._keep_figures(divergence)
        how = "token by token" if self._batch_size == 1 else "in small batches"
        against = f"{divergence.reference}, run {how}: {divergence}."
        if self._limits.exceeded(divergence):
            self._stop_soon_after(self._limits.first(divergence))
            cache_explains = bool(lossy_cache) and self._cache_alone_goes_wrong(lossy_cache)
            return Comparison(False, f"The recorded probabilities differ from {against}", cache_explains=cache_explains)
        if self._stale_input:
            return Comparison(False, self._stale_input.message)
        if self._calls.crashed:
            return Comparison(False, "The engine failed, and the CPU reference does not.")
        account = f"The recorded probabilities agree with {against}"
        if rounding.exceeded(divergence):
            account += " That much is the expected loss of a quantised cache."
        if self._calls.prompt.loaded:
            account += f" That rules out the {self._calls.prompt.loaded} cached tokens that were loaded from disk."
        return Comparison(True, account)

    def _compare_recording(self) -> Divergence | None:
        """Run the reference, and compare the trace with it. None if the engine crashed before any token."""
        calls = self._calls
        self._log.doing("Running the CPU reference")
        self._reference = self._call(trials.score_reference, self._reference_run(), calls.tokens[: self._last + 1])
        if not calls.recording.tokens and not calls.ended_non_finite:
            return None
        broke_at = calls.last if calls.ended_non_finite else None
        return self._call(trials.compare_trace, calls.recording.tokens, calls.first, self._reference, broke_at)

    def _compare_token_by_token(self) -> Divergence | None:
        """This is slow, but it shares no fault of batched prefill or of the thread count with the recording."""
        threads = self._calls.loaded.threads or 1
        other_threads = threads - 1 if threads > 1 else min(2, usable_cores())
        self._batch_size = 1
        self.reference_settings = self.reference_settings.changed(threads=other_threads)
        return self._compare_recording()

    def _cache_alone_goes_wrong(self, lossy_cache: dict[str, str]) -> bool:
        """Whether the recorded calls are right with an f16 cache, and the reference's are wrong with this one."""
        lossless = RuntimeChange("cache_type_k", "an f16 cache", dict.fromkeys(lossy_cache, "f16"))
        if self._goes_wrong(lossless):
            return False
        flash_attn = "on" if "cache_type_v" in lossy_cache else "off"  # a quantised V cache needs it
        run = replace(
            self._reference_run(), settings=self.reference_settings.changed(lossy_cache, flash_attn=flash_attn)
        )
        return self._limits.exceeded(self._call(trials.trial, run, self._reference))

    def _reference_run(self) -> Run:
        return Run(self.reference_settings, [], self._calls.in_batches(self._last, self._batch_size))

    def _keep_figures(self, divergence: Divergence) -> None:
        explanation = self._log.explanation
        explanation.kl_by_token = [figure(kl) for kl in divergence.kl.values()]
        explanation.kl_limit = figure(self._limits.token)
        explanation.evidence |= divergence.evidence() | self._limits.evidence()

    def _stop_soon_after(self, position: int | None) -> None:
        """Take note of where the fault starts. Replays need not go far past it."""
        if position is None:
            return
        self._log.explanation.first_token = position - self._calls.first
        self._log.explanation.first_position = position
        self._last = min(self._last, position + _TOKENS_PAST_THE_FAULT)
        tops = {at: top for at, top in self._reference.tops.items() if at <= self._last}
        self._reference = self._reference._replace(tops=tops)

    # Narrowing down

    def diagnose(self) -> Diagnosis:
        if not self._goes_wrong(AS_RECORDED):
            return self._diagnose_without_replay()
        self._log.step("The recorded calls, with the earlier requests of that context, show the fault again.")
        changes = self._curing_changes()
        if not changes and self._batch_size > 1:
            self._log.step("Nothing gives the reference's result, so it is run again token by token.")
            self._compare_token_by_token()
            changes = self._curing_changes()
        if self._stale_input:  # otherwise a new context comes last, because it also prefills in other shapes
            changes.sort(key=lambda change: change.setting != "reuse_context")

        if self._calls.crashed:
            summary = f"The runtime failed ({self._calls.recording.error})."
        else:
            summary = f"The runtime computed this reply wrongly{self._locate(changes)}."
        if changes:
            return Diagnosis(summary, [self._mildest(change) for change in changes])
        flag = f"--device none -fa off -ctk f16 -ctv f16 -ub {self._batch_size} --draft off --no-reuse-context"
        return Diagnosis(f"{summary} No single setting avoids it.", [Cure(None, flag)])

    def _diagnose_without_replay(self) -> Diagnosis:
        """What can be said of a fault that the same calls do not show again."""
        prompt = self._calls.prompt
        if self._stale_input:
            self._log.explanation.first_layer = 0
            cures = [Cure("reuse_context", "--no-reuse-context")] if prompt.history else []
            return Diagnosis("The runtime fed the model input that was not this request's.", cures)
        if self._calls.crashed:
            summary = f"The engine failed, and does not fail again on the same request: {self._calls.recording.error}."
            return Diagnosis(summary, advice="Look outside the model: memory, a kill, a lost server.")
        if prompt.loaded:
            summary = "The cache that was loaded from disk was wrong: the same calls are right without it."
            return Diagnosis(summary, [Cure("resume_limit_mb", "--resume-limit-mb 0")])
        summary = "The runtime computed this reply wrongly, but the same calls give the right result now."
        return Diagnosis(summary, advice="Suspect a race, the hardware, or a build that has changed.")

    def _run(self, change: RuntimeChange) -> Run:
        calls = self._calls
        fresh = change.setting == "reuse_context"
        plan = calls.as_recorded(self._last, fresh=fresh, drafts=change.setting != "draft")
        return Run(calls.settings.changed(change.values), [] if fresh else calls.prompt.history, plan)

    def _goes_wrong(self, change: RuntimeChange) -> bool:
        """Whether the recorded calls crash, or differ from the reference, after a change."""
        self._log.doing(f"Replaying with {change.flag}")
        run = self._run(change)
        # Outside the try: a lost server or a full device says nothing about how the reply was computed.
        self._engine.call(jobs.load_model, run.settings)
        try:
            if self._calls.crashed:
                self._sample_past_the_crash(run)
            return self._limits.exceeded(self._call(trials.trial, run, self._reference))
        except Crashed as error:
            self._log.step(f"With {change.flag}, {error}.")
            return True

    def _sample_past_the_crash(self, run: Run) -> None:
        """Generate with the recorded seed, to meet the tokens that the trace lost."""
        calls = self._calls
        settings = run.settings.changed(max_tokens=len(calls.recording.tokens) + _TOKENS_PAST_A_CRASH)
        request = Request([], settings, prompt_ids=calls.prompt_ids, boundaries=calls.prompt.boundaries)
        request.moves = calls.recording.moves
        request.history = run.history
        request.cached = (calls.prompt.cached or 0) if run.history else 0
        for event in self._engine.generate(request):
            self._log.listen(event)
            if isinstance(event, Done) and event.finish_reason == "cancelled":
                raise Interrupted

    def _curing_changes(self) -> list[RuntimeChange]:
        curing = []
        for change in runtime_changes.towards_reference(self._calls, self.reference_settings, self._batch_size):
            if self._goes_wrong(change):
                self._log.step(f"With {change.flag}: still wrong.")
            else:
                self._log.step(f"With {change.flag}: right.")
                curing.append(change)
        return curing

    def _mildest(self, change: RuntimeChange) -> Cure:
        """The largest micro-batch, or the most offloaded layers, that still give the right result."""
        loaded = self._calls.loaded
        if change.setting == "ubatch" and loaded.ubatch:
            powers = (1 << power for power in range(loaded.ubatch.bit_length()))
            options = [runtime_changes.micro_batch(size) for size in powers if self._batch_size <= size < loaded.ubatch]
            first_bad = bisect_left(options, True, lo=1, key=self._goes_wrong)
            change = options[first_bad - 1]
        elif change.setting == "gpu_layers" and loaded.offload:
            options = [runtime_changes.offloading(layers) for layers in range(loaded.offload.layers)]
            first_bad = bisect_left(options, True, key=self._goes_wrong)
            if first_bad:
                self._note_bad_layer(loaded.offload.total - first_bad)  # layers are offloaded from the last one back
                change = options[first_bad - 1]
        return Cure(change.setting, change.flag)

    def _note_bad_layer(self, layer: int) -> None:
        explanation = self._log.explanation
        self._log.step(f"The fault appears once layer {layer} is offloaded.")
        explanation.evidence["first_bad_offloaded_layer"] = layer
        if explanation.first_layer is None:
            explanation.first_layer = layer

    def _locate(self, curing: list[RuntimeChange]) -> str:
        """Find the first bad layer and position. Returns the words that say where the fault starts."""
        explanation = self._log.explanation
        self._log.doing("Comparing the layers")
        words = "" if explanation.first_token is None else f" from token {explanation.first_token} of the reply"
        cured = self._run(curing[0]) if curing else None
        tokens = self._calls.tokens[: self._last + 1]
        try:
            departure = self._call(
                trials.locate_departure, self._reference_run(), self._run(AS_RECORDED), cured, tokens
            )
        except Crashed:
            return words
        explanation.error_by_layer = departure.by_layer
        explanation.first_layer = departure.layer
        if departure.layer is None:
            self._log.step("With the graph being read, no layer differs: the fault is after them, or reading hides it.")
            return words
        explanation.first_position = departure.position
        place = "in the input embeddings" if departure.at_input else f"at layer {departure.layer}"
        return f"{words}: it first goes wrong {place}, at position {departure.position} of the context"


def _allowing_loss(rounding: Limits, loss: float) -> Limits:
    """Limits that also allow the mean KL which a cache type is expected to lose."""
    return Limits(max(rounding.mean, loss), max(rounding.token, _WORST_TOKEN_PER_MEAN_LOSS * loss), rounding.noise)
