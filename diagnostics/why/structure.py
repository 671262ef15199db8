"""Whether a fault in a tool call, reasoning or JSON comes from a template, or from a server's parser or sampler."""

from collections.abc import Callable
from dataclasses import replace

from tokenglass.diagnostics.detectors.findings import KINDS, STRUCTURAL
from tokenglass.diagnostics.doctor.answer import Answer
from tokenglass.diagnostics.doctor.chat import tools
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.explanation import Culprit, Explanation, Verdict
from tokenglass.diagnostics.why.resending import Resending
from tokenglass.engine import structured
from tokenglass.engine.text.parser import is_field_reasoning
from tokenglass.engine.text.template import uses_tools

PARSER = "Give the server a template that it can parse, or the right parser, and report it with this trace."


def _checked(asker: Client, name: str, note: Callable[[str], object]) -> Result:
    try:
        result = replace(asker.shared(tools.FUNCTIONS[name]), id=name)
    except Inconclusive as reason:
        result = Result("skip", str(reason), id=name)
    note(f"{name}: {result.summary}")
    return result


def unshown(asker: Client, recording: Recording, note: Callable[[str], object]) -> Result | None:
    """The check which says that the model was not shown the tools, calls or results of this request as they are."""
    request, kinds = recording.request, {finding.kind for finding in recording.faults}
    suspects_tools = any(KINDS[kind].why_checks_tools for kind in kinds)
    names = ["offered"] if structured.offered(request.settings) and suspects_tools else []
    for name in names + ["history", "encoding"] * uses_tools(request.messages):
        result = _checked(asker, f"tools.{name}", note)
        lacking = name == "offered" and result.status != "pass" and asker.abilities and not asker.abilities.shows_tools
        if result.status == "fail" or lacking or (result.status == "warn" and asker.remote):
            return replace(result, advice=result.advice or "Use a model, or a template, that takes tools.")
    return None


class Structure:
    def __init__(self, server: Resending, found: Explanation) -> None:
        self.recording = recording = server.recording
        self.found, self.note = found, found.steps.append
        self.kinds = [kind for kind in server.wanted if kind in STRUCTURAL]
        self.seen = " and ".join(self.kinds).replace("_", " ")
        settings = server.settings.changed(
            max_tokens=max(256, 2 * (recording.completion_tokens or len(recording.tokens)))
        )
        self.heard = Answer(replace(recording.request, settings=settings, scored=False), recording)
        self.asker = Client(server.endpoint, settings)

    def is_at_fault(self) -> bool:
        return bool(self.kinds) and (self.parser() or self.template() or self.enforcement())

    def blame(self, verdict: Verdict, culprit: Culprit, summary: str, advice: str, setting: str | None = None) -> bool:
        self.found.culprit = culprit
        return self.found.conclude(verdict, summary, advice, setting)

    def enforces(self) -> bool:
        return _checked(self.asker, "tools.schema", lambda _: None).status == "pass"

    def parser(self) -> bool:
        offered = structured.offered(self.heard.request.settings)
        if (offered or "empty_reply" in self.kinds) and (how := tools.how_call_was_lost(self.asker, self.heard)):
            what = "made a call" if offered else "wrote a reply"
            return self.blame("server", "parser", f"The model {what}, and the server lost it: {how}.", PARSER)
        if tools.json_came_as_reasoning(self.heard):
            return self.blame("server", "parser", "The server took the JSON for reasoning.", "Try --thinking off.")
        if "reasoning_leak" in self.kinds and not any(map(is_field_reasoning, self.recording.parts)):
            summary = "The model marked its reasoning, and the server did not set it apart."
            return self.blame("server", "parser", summary, "Turn on the reasoning parser for this model's format.")
        return False

    def template(self) -> bool:
        if not (result := unshown(self.asker, self.recording, self.note)):
            return False
        summary = f"The {self.seen} comes from the server's chat template. {result.summary}"
        return self.blame("server", "template", summary, result.advice, "template")

    def enforcement(self) -> bool:
        settings = self.heard.request.settings
        for name, asked in (("schema", "schema_violation" in self.kinds), ("required", structured.must_call(settings))):
            if asked and (result := _checked(self.asker, f"tools.{name}", self.note)).status == "fail":
                return self.blame(
                    "server", "sampler", f"The server's sampler is at fault. {result.summary}", result.advice
                )
        return False
