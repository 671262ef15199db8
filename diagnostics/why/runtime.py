"""Whether the runtime computed a reply wrongly, and if so which setting, token and layer are to blame."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenglass.configs import SPECS
from tokenglass.diagnostics.compare.divergence import (
    CPU_ONLY,
    REFERENCE,
    Divergence,
    Limits,
    Run,
    expected_loss,
    figure,
)
from tokenglass.diagnostics.compare.handles import forcing, trials
from tokenglass.diagnostics.compare.reference import Scores
from tokenglass.diagnostics.why.case import Case
from tokenglass.engine import Crashed
from tokenglass.engine.events import SAVE
from tokenglass.engine.system.machine import usable_cores
from tokenglass.engine.worker.handles import jobs

_PLACING = ("override_tensor", "cpu_moe", "n_cpu_moe", "kv_offload")
_AFTER = 12  # tokens past the first divergence that each trial replays


@dataclass
class _Change:
    setting: str
    flag: str
    values: dict[str, Any]


_AS_RECORDED = _Change("", "", {})


class Runtime:
    def __init__(self, case: Case) -> None:
        self.case, self.found = case, case.explanation
        self.reference = Scores("", {})
        self.size, self.last = 32, case.last
        self.limits = Limits(0, 0, 0)

    def is_at_fault(self) -> bool:
        case, found = self.case, self.found
        case.doing("Measuring the noise floor")
        self.limits = floor = case.call(forcing.limits, case.reference)
        if loss := expected_loss(case.settings):
            self.limits = Limits(max(floor.mean, loss), max(floor.token, 6 * loss), floor.noise)
        divergence = self._recorded()
        if divergence and case.recording.faults and not self.limits.exceeded(divergence):
            divergence = self._recorded(strict=True)
        found.kl_by_token = [figure(kl) for kl in divergence.kl.values()] if divergence else []
        found.kl_limit = figure(self.limits.token)
        found.evidence |= (divergence.evidence() if divergence else {"positions": 0}) | self.limits.evidence()
        stale = next((f for f in case.recording.faults if f.kind == "stale_input"), None)
        if any(math.isnan(top.logprobs[0]) for top in self.reference.tops.values()):
            case.note("The reference's own logits are not finite.")
            return False
        how = "token by token" if self.size == 1 else "in small batches"
        if divergence and self.limits.exceeded(divergence):
            case.note(f"The recorded probabilities differ from {divergence.reference}, run {how}: {divergence}.")
        elif stale:
            case.note(stale.message)
        elif divergence and not case.crashed:
            note = " That much is the expected loss of a quantised cache." if floor.exceeded(divergence) else ""
            case.note(f"The recorded probabilities agree with {divergence.reference}, run {how}: {divergence}.{note}")
            if case.prompt.loaded:
                case.note(f"That rules out the {case.prompt.loaded} cached tokens that were loaded from disk.")
            return False
        if divergence and (position := self.limits.first(divergence)) is not None:
            found.first_token, found.first_position = position - case.first, position
            self.last = min(case.last, position + _AFTER)
            tops = {at: top for at, top in self.reference.tops.items() if at <= self.last}
            self.reference = self.reference._replace(tops=tops)
        return self._blame(stale is not None)

    def _recorded(self, *, strict: bool = False) -> Divergence | None:
        """`strict` is slow, but shares no fault of batched prefill or of the thread count with the recording."""
        case = self.case
        if strict:
            threads = case.loaded.threads or 1
            self.size, case.reference = 1, case.reference.changed(threads=threads - 1 or min(2, usable_cores()))
        case.doing("Running the CPU reference")
        run, done = Run(case.reference, [], case.plainly(self.last, self.size)), case.recording.done
        self.reference = case.call(trials.score_reference, run, case.tokens[: self.last + 1])
        broke_at = case.last if done and done.non_finite else None
        if not case.recording.tokens and broke_at is None:  # it crashed before its first token
            return None
        found: Divergence = case.call(trials.compare_trace, case.recording.tokens, case.first, self.reference, broke_at)
        return found

    def _run(self, change: _Change) -> Run:
        case, settings = self.case, self.case.settings.changed(change.values)
        fresh = change.setting == "reuse_context"
        plan = case.as_recorded(self.last, fresh=fresh, drafts=change.setting != "draft")
        return Run(settings, [] if fresh else case.prompt.history, plan)

    def _diverges(self, change: _Change) -> bool:
        self.case.doing(f"Replaying with {change.flag or 'the recorded settings'}")
        run = self._run(change)
        # Outside the try: a lost server or a full device says nothing about how the reply was computed.
        self.case.engine.call(jobs.load_model, run.settings)
        try:
            if self.case.crashed:
                self.case.regenerate(run)
            return self.limits.exceeded(self.case.call(trials.trial, run, self.reference))
        except Crashed as error:
            self.case.note(f"With {change.flag or 'the recorded settings'}, {error}.")
            return True

    def _changes(self) -> Iterator[_Change]:
        """Each setting that differs from the reference, moved to the reference's value."""
        case, settings, loaded = self.case, self.case.settings, self.case.loaded
        if settings.cache_type_k != "f16":
            yield _Change("cache_type_k", "-ctk f16", {"cache_type_k": "f16"})
        if settings.cache_type_v != "f16":
            yield _Change("cache_type_v", "-ctv f16", {"cache_type_v": "f16"})
        offloaded = len(loaded.memory) > 1
        for name in ("mmap", "mlock", "swa_full", *_PLACING * offloaded):
            if getattr(settings, name) != (usual := REFERENCE[name]):
                flag = SPECS[name].as_flag(usual) or f"no {SPECS[name].flags[0]}"
                yield _Change(name, flag, {name: usual})
        if offloaded and case.prompt.images and settings.mmproj_offload:
            yield _Change("mmproj_offload", "--no-mmproj-offload", {"mmproj_offload": False})
        if offloaded:
            yield _Change("gpu_layers", "--device none", CPU_ONLY)
        if any(step.outputs == SAVE for step in case.prompt.history):
            yield _Change("checkpoints", "--ctx-checkpoints 0", {"checkpoints": 0})
        if loaded.flash_attn:
            also = "" if settings.cache_type_v == "f16" else " -ctv f16"
            yield _Change("flash_attn", f"-fa off{also}", {"flash_attn": "off", "cache_type_v": "f16"})
        drafts = settings.draft != "off" or settings.model_draft
        if drafts and (case.crashed or any(b.phase == "draft" for b in case.recording.batches)):
            yield _Change(
                "draft",
                "--draft off" + " and no -md" * bool(settings.model_draft),
                {"draft": "off", "model_draft": None},
            )
        if (loaded.ubatch or 0) > self.size and not case.whole_tiles:
            yield _Change("ubatch", f"-ub {self.size}", {"ubatch": self.size})
        if loaded.threads != case.reference.threads:
            yield _Change("threads", f"-t {case.reference.threads}", {"threads": case.reference.threads})
        if case.prompt.history:
            yield _Change("reuse_context", "--no-reuse-context", {})

    def _blame(self, stale: bool) -> bool:
        case, found = self.case, self.found
        report = "It is a bug in the runtime: `tokenglass trace export` writes a report."
        if not self._diverges(_AS_RECORDED):
            if stale:
                found.first_layer, found.flag = 0, "--no-reuse-context" if case.prompt.history else None
                summary = "The runtime fed the model input that was not this request's."
                return found.conclude("runtime", summary, report, "reuse_context" if found.flag else None)
            if case.crashed:
                summary = f"The engine failed, and does not fail again on the same request: {case.recording.error}."
                return found.conclude("runtime", summary, "Look outside the model: memory, a kill, a lost server.")
            if case.prompt.loaded:
                found.flag = "--resume-limit-mb 0"
                summary = "The cache that was loaded from disk was wrong: the same calls are right without it."
                return found.conclude("runtime", summary, f"{found.flag} keeps none. {report}", "resume_limit_mb")
            summary = "The runtime computed this reply wrongly, but the same calls give the right result now."
            return found.conclude("runtime", summary, "Suspect a race, the hardware, or a build that has changed.")
        case.note("The recorded calls, with the earlier requests of that context, show the fault again.")
        if not (cures := self._cures()) and self.size > 1:
            case.note("Nothing gives the reference's result, so it is run again token by token.")
            self._recorded(strict=True)
            cures = self._cures()
        # A new context also prefills in other shapes, so it is blamed last unless the input was seen to be stale.
        cures.sort(key=lambda cure: not (stale and cure.setting == "reuse_context"))
        error = case.recording.error
        what = f"failed ({error})" if case.crashed else f"computed this reply wrongly{self._where(cures)}"
        if not cures:
            found.flag = f"--device none -fa off -ctk f16 -ctv f16 -ub {self.size} --draft off --no-reuse-context"
            summary = f"The runtime {what}. No single setting avoids it."
            return found.conclude("runtime", summary, f"The reference is right: {found.flag}. {report}")
        flags = [self._mildest(cure) for cure in cures]
        found.flag = flags[0]
        found.evidence["avoided_by"] = flags
        cause = {"reuse_context": "state left by an earlier request"}.get(cures[0].setting, cures[0].setting)
        summary = f"The runtime {what}. The cause is {cause}."
        return found.conclude("runtime", summary, f"Avoid it with {' or '.join(flags)}. {report}", cures[0].setting)

    def _cures(self) -> list[_Change]:
        cures = []
        for change in self._changes():
            cured = not self._diverges(change)
            self.case.note(f"With {change.flag}: {'right' if cured else 'still wrong'}.")
            cures += [change] if cured else []
        return cures

    def _mildest(self, cure: _Change) -> str:
        """Bisect to the largest micro-batch, or the most offloaded layers, that still give the right result."""
        loaded = self.case.loaded
        if cure.setting == "ubatch":
            sizes = [1 << power for power in range(24) if self.size <= 1 << power < (loaded.ubatch or 0)]
            bad = bisect_left(sizes, True, lo=1, key=lambda n: self._diverges(_Change("", f"-ub {n}", {"ubatch": n})))
            return f"-ub {sizes[bad - 1]}"
        if cure.setting == "gpu_layers" and loaded.offload:
            counts = range(loaded.offload.layers)
            bad = bisect_left(counts, True, key=lambda n: self._diverges(_Change("", f"-ngl {n}", {"gpu_layers": n})))
            if bad:  # layers are offloaded from the last one back
                layer = loaded.offload.total - bad
                self.case.note(f"The fault appears once layer {layer} is offloaded.")
                self.found.evidence["first_bad_offloaded_layer"] = layer
                self.found.first_layer = layer if self.found.first_layer is None else self.found.first_layer
                return f"-ngl {bad - 1}"
        return cure.flag

    def _where(self, cures: list[_Change]) -> str:
        case, found = self.case, self.found
        case.doing("Comparing the layers")
        good = Run(case.reference, [], case.plainly(self.last, self.size))
        words = "" if found.first_token is None else f" from token {found.first_token} of the reply"
        try:
            bad, cured = self._run(_AS_RECORDED), self._run(cures[0]) if cures else None
            parting = case.call(trials.locate_departure, good, bad, cured, case.tokens[: self.last + 1])
        except Crashed:
            return words
        found.error_by_layer, found.first_layer = parting.by_layer, parting.layer
        if parting.layer is None:
            case.note("With the graph being read, no layer differs: the fault is after them, or reading hides it.")
            return words
        found.first_position = parting.position
        place = "in the input embeddings" if parting.at_input else f"at layer {parting.layer}"
        return f"{words}: it first goes wrong {place}, at position {parting.position} of the context"
