"""A reply with its findings, built from events as they arrive or as a trace gives them back."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenglass.configs import SPECS
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.detectors import Scanner
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.loops.token_loop import token_loop
from tokenglass.diagnostics.detectors.reply.structure import Schemas, judge, merged
from tokenglass.diagnostics.detectors.reply.truncation import truncated
from tokenglass.diagnostics.detectors.scanner import scan_stream
from tokenglass.engine import Image, Reply, Request
from tokenglass.engine.events import ENDED, Batch, Done, Event, Failed, Loaded, Prompt, Token
from tokenglass.engine.text.parser import Text, split, unmarked

_NON_FINITE = (
    "A weight is NaN or infinite, or a value overflowed in this backend or cache type.",
    "Run `tokenglass doctor`, which names a damaged tensor, or `tokenglass why` on this reply.",
)
_SEE_BYTES = "`tokenglass trace show` lists the bytes of each token."
_STALE = (
    "The runtime fed the model something other than this request's tokens, such as input left from an earlier one.",
    "Run `tokenglass why` on this reply. Until it is fixed, load the model anew for each request.",
)


@dataclass(kw_only=True)
class Recording(Reply):
    request: Request
    trace: Path | None = None
    failure: str | None = None  # the kind of `error`
    cut_short: bool = False  # its trace ends before the reply did
    status: int | None = None  # the HTTP status that came with `error`
    unchecked: list[str] = field(default_factory=list)  # the notices that say what no detector could judge
    earlier_images: list[Image] = field(default_factory=list)  # from a trace: those that only its history holds
    verdict: dict[str, Any] | None = None  # of the latest `why`, with the keys of its JSON
    _scanner: Scanner | None = None
    _engine: dict[str, Finding] = field(default_factory=dict)  # one finding per kind, from the engine's own evidence
    _structural: list[Finding] = field(default_factory=list)
    _length: int = 0

    def add(self, event: Event) -> None:
        super().add(event)
        match event:
            case Loaded():
                self.request = self.request.advised(event.advice)
            case Prompt():
                self._scanner = Scanner(self.loaded.special_tokens if self.loaded else ())
                self._feed(event.prefix)
                self._leave_unchecked(self.request.unchecked)
            case Token():
                if event.non_finite:
                    self._flag("non_finite", f"{event.non_finite} logits were NaN or infinite", len(event.text))
                self._feed(event.text)
            case Batch():
                self._check(event)
            case Done() | Failed():
                self.failure = event.kind if isinstance(event, Failed) else None
                self.status = event.status if isinstance(event, Failed) else None
                if isinstance(event, Done):
                    self._feed(event.text)
                    if event.non_finite:
                        self._flag(
                            "non_finite",
                            "A vector is not finite" if self.remote else "No logit was finite, so the reply ended here",
                        )
                    elif not self.request.settings.raw or self.request.settings.json_schema:
                        self._judge_structure(event)
                    if self.loaded and self.remote and event.finish_reason != "cancelled":
                        counts = event.prompt_tokens, self.loaded.context, event.unread
                        self._structural += truncated(self.request.with_system(), *counts)
                if self._scanner:
                    self._scanner.finish()
                if self.done and "repetition" not in (finding.kind for finding in self.findings):
                    self._structural += token_loop(self.tokens, self.done, self._length, self.request)

    def _judge_structure(self, done: Done) -> None:
        schemas = Schemas()
        ended = done.finish_reason in ENDED
        self._structural = judge(self.parts, self.request, ended, len(self.opener), done.reported, schemas)
        self._leave_unchecked(schemas.unchecked)

    def _leave_unchecked(self, sentences: list[str]) -> None:
        self.unchecked += sentences
        self.notices += sentences

    def _feed(self, text: str) -> None:
        self._length += len(text)
        if self._scanner and text:
            self._scanner.feed(text)

    def _check(self, batch: Batch) -> None:
        if batch.image and (count := batch.image.non_finite):
            self._flag(
                "non_finite", f"The projector made {count} values that are not finite, at position {batch.start}"
            )
        for reading in batch.readings:
            where = f"The {reading.name.replace('_', '-')} input of the {batch.phase} batch at position {batch.start}"
            if reading.fault:
                self._flag("stale_input", f"{where} is not this request's: {reading.fault}")
            elif reading.norm is None:
                self._flag("non_finite", f"{where} is not finite")
        if None in batch.layer_norms:
            layer = batch.layer_norms.index(None)
            self._flag("non_finite", f"Layer {layer} gave values that are not finite, from position {batch.start}")

    def _flag(self, kind: str, message: str, width: int = 0) -> None:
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
            if finding.kind == "special_token_leak" and not all(isinstance(part, Text) for part in self.parts):
                found += self._beside_markers(finding)
                continue
            if self._is_cut_end(finding):
                cause = f"The reply ended ({self.finish_reason}) before the rest of this character's bytes came."
                finding = replace(finding, cause=cause, advice="Nothing is broken. Continue the reply, or raise -n.")
            elif finding.kind == "replacement_char":
                finding = self._by_its_bytes(finding)
            found.append(finding)
        return merged(found, self._structural)

    @property
    def faults(self) -> list[Finding]:
        """The findings, without a last character that only the end of the reply cut short."""
        return [finding for finding in self.findings if not self._is_cut_end(finding)]

    def _by_its_bytes(self, finding: Finding) -> Finding:
        """A local trace has the bytes, so the cause is known. A server may have put the mark there itself."""
        tokens = self.tokens[self.token_at(finding.start) : self.token_at(finding.end - 1) + 1]
        copied = any("\ufffd" in message.content for message in self.request.with_system())
        if any(token.invalid for token in tokens) and not self.remote:
            return replace(finding, cause="The model wrote bytes that are not valid UTF-8.", advice=_SEE_BYTES)
        if self.remote and not copied:
            return finding
        cause = (
            "The model wrote the mark itself, as valid UTF-8" if not self.remote else "It may be no fault of decoding"
        )
        advice = "Mend the text that it was given." if copied else _SEE_BYTES
        return replace(finding, cause=cause + (": its prompt has one to copy." if copied else "."), advice=advice)

    def _is_cut_end(self, finding: Finding) -> bool:
        cut = self.done is not None and self.done.cut_character
        return cut and finding.kind == "replacement_char" and finding.start >= self._length - 1

    def _beside_markers(self, finding: Finding) -> list[Finding]:
        """What is left of a leak without the control tokens that a model writes around its reasoning and answer."""
        text = unmarked(self.parts)[len(self.opener) :][finding.start : finding.end]
        left = scan_stream(text, self.loaded.special_tokens if self.loaded else ())
        at = finding.start
        return [replace(each, start=at + each.start, end=at + each.end) for each in left if each.kind == finding.kind]

    @property
    def perplexity(self) -> float | None:
        logprobs = [token.logprob for token in self.tokens if token.logprob is not None]
        return math.exp(min(700, -sum(logprobs) / len(logprobs))) if logprobs else None

    @property
    def chosen(self) -> dict[str, dict[str, Any]]:
        """The value and origin of each sampling setting, and of the others that are not at their default."""
        settings = self.request.settings
        others = (
            name for name in SPECS if not settings.comes_from(name, Origin.DEFAULT) and SPECS[name].group != "Model"
        )
        names = [*settings.values("Sampling"), *others]
        return {name: {"value": getattr(settings, name), "origin": settings.origin(name)} for name in names}

    def report(self) -> dict[str, Any]:
        """What `run --json` prints."""
        whole: dict[str, Any] = {
            "text": self.text,
            "prompt_ids": self.prompt.ids if self.prompt else None,
            "tokens": self.ids,
        }
        findings, trace = [vars(finding) for finding in self.findings], self.trace and str(self.trace)
        reasoning, content, _ = split(self.parts)
        whole |= {"content": content, "reasoning": reasoning or None}
        whole["tool_calls"] = [call.as_openai() for call in self.calls]
        return {**whole, **self.figures(), "settings": self.chosen, "findings": findings, "trace": trace}
