"""A reply with its findings, built from events as they arrive or as a trace gives them back."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenglass.diagnostics.detectors import Scanner
from tokenglass.diagnostics.detectors.findings import Finding, Kind
from tokenglass.engine import Reply, Request
from tokenglass.engine.events import Batch, Done, Event, Failed, Prompt, Token
from tokenglass.engine.text.parser import Reasoning

_NON_FINITE = (
    "A weight is NaN or infinite, or a value overflowed in this backend or cache type.",
    "Run `tokenglass doctor`, which names a damaged tensor, or `tokenglass why` on this reply.",
)
_STALE = (
    "The runtime fed the model something other than this request's tokens, such as input left from an earlier one.",
    "Run `tokenglass why` on this reply. Until it is fixed, load the model anew for each request.",
)


@dataclass(kw_only=True)
class Recording(Reply):
    request: Request
    trace: Path | None = None
    failure: str | None = None  # the kind of `error`
    _scanner: Scanner | None = None
    _engine: dict[str, Finding] = field(default_factory=dict)  # one finding per kind, from the engine's own evidence
    _length: int = 0

    def add(self, event: Event) -> None:
        super().add(event)
        match event:
            case Prompt():
                self._scanner = Scanner(self.loaded.special_tokens if self.loaded else ())
                self._feed(event.prefix)
            case Token():
                if event.non_finite:
                    self._flag("non_finite", f"{event.non_finite} logits were NaN or infinite", len(event.text))
                self._feed(event.text)
            case Batch():
                self._check(event)
            case Done() | Failed():
                self.failure = event.kind if isinstance(event, Failed) else None
                if isinstance(event, Done):
                    self._feed(event.text)
                    if event.non_finite:
                        self._flag("non_finite", "No logit was finite, so the reply ended here")
                if self._scanner:
                    self._scanner.finish()

    def _feed(self, text: str) -> None:
        self._length += len(text)
        if self._scanner and text:
            self._scanner.feed(text)

    def _check(self, batch: Batch) -> None:
        for reading in batch.readings:
            where = f"The {reading.name.replace('_', '-')} input of the {batch.phase} batch at position {batch.start}"
            if reading.fault:
                self._flag("stale_input", f"{where} is not this request's: {reading.fault}")
            elif reading.norm is None:
                self._flag("non_finite", f"{where} is not finite")
        if None in batch.layer_norms:
            layer = batch.layer_norms.index(None)
            self._flag("non_finite", f"Layer {layer} gave values that are not finite, from position {batch.start}")

    def _flag(self, kind: Kind, message: str, width: int = 0) -> None:
        advice = _STALE if kind == "stale_input" else _NON_FINITE
        self._engine.setdefault(kind, Finding(kind, self._length, 0, message + ".", *advice))
        self._engine[kind].end = self._length + width

    @property
    def runaway(self) -> bool:
        return self._scanner is not None and self._scanner.runaway

    @property
    def findings(self) -> list[Finding]:
        """Spans count characters of `text`."""
        found = [*self._engine.values()]
        if "stale_input" in self._engine:  # everything after a wrong input rests on it
            self._engine["stale_input"].end = self._length
        for finding in list(self._scanner.findings) if self._scanner else ():
            if finding.kind == "special_token_leak" and self._is_reasoning_marker(finding):
                continue
            if self._is_cut_end(finding):
                cause = f"The reply ended ({self.finish_reason}) before the rest of this character's bytes came."
                finding = replace(finding, cause=cause, advice="Nothing is broken. Continue the reply, or raise -n.")
            found.append(finding)
        return sorted(found, key=lambda finding: finding.start)

    @property
    def faults(self) -> list[Finding]:
        """The findings, without a last character that only the end of the reply cut short."""
        return [finding for finding in self.findings if not self._is_cut_end(finding)]

    def _is_cut_end(self, finding: Finding) -> bool:
        cut = self.done is not None and self.done.cut_character
        return cut and finding.kind == "replacement_char" and finding.start >= self._length - 1

    def _is_reasoning_marker(self, finding: Finding) -> bool:
        """Some models write their reasoning between control tokens, which is no leak."""
        text, first = self.text, self.parts[0]
        if not isinstance(first, Reasoning):
            return False
        for marker in first.markers or ():
            text = text.replace(marker, " " * len(marker), 1)
        rest = Scanner(self.loaded.special_tokens if self.loaded else ())
        return not any(f.kind == finding.kind for f in rest.feed(text[finding.start : finding.end]) + rest.finish())

    @property
    def perplexity(self) -> float | None:
        logprobs = [token.logprob for token in self.tokens if token.logprob is not None]
        return math.exp(min(700, -sum(logprobs) / len(logprobs))) if logprobs else None

    def report(self) -> dict[str, Any]:
        """What `run --json` prints."""
        whole = {"text": self.text, "prompt_ids": self.prompt.ids if self.prompt else None, "tokens": self.ids}
        findings, trace = [vars(finding) for finding in self.findings], self.trace and str(self.trace)
        return {**whole, **self.figures(), "findings": findings, "trace": trace}
