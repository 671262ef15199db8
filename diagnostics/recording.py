"""A reply with its findings, built from events as they arrive or as a trace gives them back."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenglass.configs import SPECS, Settings
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.detectors import Scanner
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.loops.token_loop import token_loop
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker, merge_findings, structural_findings
from tokenglass.diagnostics.detectors.reply.truncation import truncation_findings
from tokenglass.diagnostics.detectors.scanner import scan_stream
from tokenglass.diagnostics.detectors.vectors import Vector
from tokenglass.engine import Image, Reply, Request
from tokenglass.engine.events import Batch, Done, Event, Failed, Loaded, Prompt, Received, Token
from tokenglass.engine.text.parser import Text, split, unmarked

# The cause and the advice of the findings that this module makes from the engine's evidence, as a detector has its own.
_ENGINE_FAULTS = {
    "non_finite": (
        "A weight is NaN or infinite, or a value overflowed in this backend or cache type.",
        "Run `tokenglass doctor`, which names a damaged tensor, or `tokenglass why` on this reply.",
    ),
    "stale_input": (
        "The runtime fed the model something other than this request's tokens, such as input left from an earlier one.",
        "Run `tokenglass why` on this reply. Until it is fixed, load the model anew for each request.",
    ),
}
_SEE_BYTES = "`tokenglass trace show` lists the bytes of each token."
_MAX_EXPONENT = 700  # math.exp overflows a little above this


@dataclass(kw_only=True)
class Recording(Reply):
    """A reply together with its request, and with what the detectors find in it so far."""

    request: Request
    checks_structure: bool = True  # off for a caller that does not take the reply as it parses
    trace: Path | None = None
    failure: str | None = None  # the kind of `error`
    cut_short: bool = False  # its trace ends before the reply did
    status: int | None = None  # the HTTP status that came with `error`
    unchecked: list[str] = field(default_factory=list)  # the notices that say what no detector could judge
    earlier_images: list[Image] = field(default_factory=list)  # from a trace: those that only its history holds
    verdict: dict[str, Any] | None = None  # of the latest `why`, with the keys of its JSON
    tolerated: list[str] = field(default_factory=list)  # the notices of what a server sent amiss, and does no harm
    vectors: list[Vector] = field(default_factory=list)  # what is kept of a server's embeddings
    _scanner: Scanner | None = None
    _engine_findings: dict[str, Finding] = field(default_factory=dict)  # one for each kind
    _whole_reply_findings: list[Finding] = field(default_factory=list)
    _received: Received | None = None
    _exchange_findings: list[Finding] = field(default_factory=list)
    _length: int = 0  # characters of `text` so far

    def add(self, event: Event) -> None:
        """Take the next event, and pass what it holds to the detectors."""
        super().add(event)
        match event:
            case Loaded():
                self.request = self.request.advised(event.advice)
            case Prompt():
                as_sent = replace(self.request, verbatim=self.request.verbatim or event.exchange)
                self._scanner = Scanner(self._special_tokens, as_sent)
                self._scan(event.prefix)
                self._note_unchecked(self.request.unchecked)
            case Token():
                if event.non_finite:
                    self._flag("non_finite", f"{event.non_finite} logits were NaN or infinite", width=len(event.text))
                self._scan(event.text)
            case Batch():
                self._check_batch(event)
            case Received():
                self._received = event
            case Done():
                self.failure = None
                self.status = None
                self._scan(event.text)
                self._check_whole_reply(event)
                self._judge_response()
                self._finish_scanning()
            case Failed():
                self.failure = event.kind
                self.status = event.status
                self._judge_response()
                self._finish_scanning()

    def add_all(self, events: Iterable[Event]) -> None:
        """Take the events of a reply that is already over."""
        for event in events:
            self.add(event)

    def add_finding(self, finding: Finding) -> None:
        """Take a fault of the exchange that the events do not show, unless it is known."""
        if not any((known.kind, known.field) == (finding.kind, finding.field) for known in self.findings):
            self._exchange_findings.append(finding)

    @property
    def findings(self) -> list[Finding]:
        """All that is wrong with the reply so far, ordered by start. Spans count characters of `text`."""
        stale_input = self._engine_findings.get("stale_input")
        if stale_input:  # everything after a wrong input rests on it
            stale_input.end = self._length
        findings = list(self._engine_findings.values())
        if self._scanner:
            for finding in list(self._scanner.findings):  # a copy, since another thread may be adding events
                findings += self._refine(finding)
        return merge_findings(findings, self._whole_reply_findings + self._exchange_findings)

    @property
    def faults(self) -> list[Finding]:
        """The findings, without a last character that only the end of the reply cut short."""
        return [finding for finding in self.findings if not self._is_cut_last_character(finding)]

    @property
    def runaway(self) -> bool:
        """Whether a loop has gone on so long that the reply should be stopped."""
        return self._scanner is not None and self._scanner.runaway

    @property
    def perplexity(self) -> float | None:
        logprobs = [token.logprob for token in self.tokens if token.logprob is not None]
        if not logprobs:
            return None
        cross_entropy = -sum(logprobs) / len(logprobs)
        return math.exp(min(_MAX_EXPONENT, cross_entropy))

    @property
    def settings_with_origins(self) -> dict[str, dict[str, Any]]:
        """The value and origin of each sampling setting, and of the others that are not at their default."""
        settings = self.request.settings
        names = [*settings.values("Sampling"), *_chosen_names(settings)]
        return {name: {"value": getattr(settings, name), "origin": settings.origin(name)} for name in names}

    def report(self) -> dict[str, Any]:
        """What `run --json` prints."""
        reasoning, content, _ = split(self.parts)
        return {
            "text": self.text,
            "prompt_ids": self.prompt.ids if self.prompt else None,
            "tokens": self.ids,
            "content": content,
            "reasoning": reasoning or None,
            "tool_calls": [call.as_openai() for call in self.calls],
            **self.figures(),
            "settings": self.settings_with_origins,
            "findings": [vars(finding) for finding in self.findings],
            "trace": str(self.trace) if self.trace else None,
        }

    @property
    def _special_tokens(self) -> list[str]:
        return self.loaded.special_tokens if self.loaded else []

    def _scan(self, text: str) -> None:
        self._length += len(text)
        if self._scanner and text:
            self._scanner.feed(text)

    def _note_unchecked(self, sentences: list[str]) -> None:
        self.unchecked += sentences
        self.notices += sentences

    def _flag(self, kind: str, message: str, width: int = 0) -> None:
        """Note a fault that the engine saw at the next `width` characters. A later one of its kind extends it."""
        end = self._length + width
        if kind in self._engine_findings:
            self._engine_findings[kind].end = end
        else:
            cause, advice = _ENGINE_FAULTS[kind]
            self._engine_findings[kind] = Finding(kind, self._length, end, f"{message}.", cause, advice)

    def _check_batch(self, batch: Batch) -> None:
        """Flag an input that is not this request's, and values that are not finite."""
        if batch.image and batch.image.non_finite:
            count = batch.image.non_finite
            message = f"The projector made {count} values that are not finite, at position {batch.start}"
            self._flag("non_finite", message)
        for reading in batch.readings:
            name = reading.name.replace("_", "-")
            subject = f"The {name} input of the {batch.phase} batch at position {batch.start}"
            if reading.fault:
                self._flag("stale_input", f"{subject} is not this request's: {reading.fault}")
            elif reading.norm is None:
                self._flag("non_finite", f"{subject} is not finite")
        if None in batch.layer_norms:
            layer = batch.layer_norms.index(None)
            self._flag("non_finite", f"Layer {layer} gave values that are not finite, from position {batch.start}")

    def _check_whole_reply(self, done: Done) -> None:
        """Judge how the reply ended, its structure, and whether a server read all of its prompt."""
        settings = self.request.settings
        if done.non_finite:
            message = "A vector is not finite" if self.remote else "No logit was finite, so the reply ended here"
            self._flag("non_finite", message)
        elif self.checks_structure and (not settings.raw or settings.json_schema):
            schemas = SchemaChecker()
            self._whole_reply_findings = structural_findings(
                self.parts, self.request, done.ended, opened=len(self.opener), reported=done.reported, schemas=schemas
            )
            self._note_unchecked(schemas.unchecked)
        if self.loaded and self.remote and done.finish_reason != "cancelled":
            messages = self.request.with_system()
            self._whole_reply_findings += truncation_findings(
                messages, done.prompt_tokens, self.loaded.context, done.unread
            )

    def _judge_response(self) -> None:
        """Judge a server's response against its API and the request."""
        if self._received is None:
            return
        from tokenglass.diagnostics.detectors.protocol.rules import judge  # slow to import, and not for a local reply

        judgement = judge(self._received, self)
        self._received = None  # it can be large
        self._exchange_findings += judgement.findings
        self.tolerated += judgement.tolerated
        self.notices += judgement.tolerated
        self.vectors = judgement.vectors

    def _finish_scanning(self) -> None:
        """Scan the last of the text. If the text shows no loop, the last tokens still may."""
        if self._scanner:
            self._scanner.finish()
        if self.done and not any(finding.kind == "repetition" for finding in self.findings):
            self._whole_reply_findings += token_loop(self.tokens, self.done, self._length, self.request)

    def _refine(self, finding: Finding) -> list[Finding]:
        """What becomes of a scanner's finding, given the parts and the tokens that the scanner does not see."""
        if finding.kind == "special_token_leak" and not all(isinstance(part, Text) for part in self.parts):
            return self._leaks_besides_markers(finding)
        if finding.kind == "replacement_char":
            return [self._with_known_cause(finding)]
        return [finding]

    def _leaks_besides_markers(self, leak: Finding) -> list[Finding]:
        """What is left of a leak without the control tokens that a model writes around its reasoning and answer."""
        text = unmarked(self.parts)[len(self.opener) :]
        rescanned = scan_stream(text[leak.start : leak.end], self._special_tokens, self.request)
        return [
            replace(finding, start=leak.start + finding.start, end=leak.start + finding.end)
            for finding in rescanned
            if finding.kind == leak.kind
        ]

    def _with_known_cause(self, finding: Finding) -> Finding:
        """A finding of U+FFFD, with the cause that the reply's end, its bytes or its prompt shows.

        A local reply has the bytes, so the cause is known. A server may have put the mark there itself.
        """
        if self._is_cut_last_character(finding):
            cause = f"The reply ended ({self.finish_reason}) before the rest of this character's bytes came."
            return replace(finding, cause=cause, advice="Nothing is broken. Continue the reply, or raise -n.")
        tokens = self.tokens[self.token_at(finding.start) : self.token_at(finding.end - 1) + 1]
        if not self.remote and any(token.invalid for token in tokens):
            return replace(finding, cause="The model wrote bytes that are not valid UTF-8.", advice=_SEE_BYTES)
        wrote_it = "The model wrote the mark itself, as valid UTF-8"
        if any("\ufffd" in message.content for message in self.request.with_system()):
            lead = "It may be no fault of decoding" if self.remote else wrote_it
            cause = f"{lead}: its prompt has one to copy."
            return replace(finding, cause=cause, advice="Mend the text that it was given.")
        if self.remote:
            return finding
        return replace(finding, cause=f"{wrote_it}.", advice=_SEE_BYTES)

    def _is_cut_last_character(self, finding: Finding) -> bool:
        if self.done is None or not self.done.cut_character:
            return False
        return finding.kind == "replacement_char" and finding.start >= self._length - 1


def _chosen_names(settings: Settings) -> list[str]:
    """The settings that someone chose or advised, other than those that name the model."""
    return [
        name for name, spec in SPECS.items() if spec.group != "Model" and not settings.comes_from(name, Origin.DEFAULT)
    ]
