"""Why a server's tool call, reasoning or JSON went wrong: its template, its parser, its sampler, or the model."""

from collections.abc import Callable
from dataclasses import replace

from tokenglass.configs import SPECS, Settings
from tokenglass.configs.schema import named
from tokenglass.diagnostics.compare.reference import OWN_REPLIES
from tokenglass.diagnostics.detectors.findings import STRUCTURAL
from tokenglass.diagnostics.doctor import tools
from tokenglass.diagnostics.doctor.asker import Asker, Heard
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.explanation import Culprit, Explanation, Verdict
from tokenglass.engine import Backend, Listener, structured
from tokenglass.engine.events import Progress
from tokenglass.engine.text.parser import is_apart
from tokenglass.engine.text.template import uses_tools

_PARSER = "Give the server a template that it can parse, or the right parser, and report it with this trace."


def _checked(asker: Asker, name: str, note: Callable[[str], object]) -> Result:
    try:
        result = replace(asker.once(tools.CHECKS[name]), id=name)
    except Inconclusive as reason:
        result = Result("skip", str(reason), id=name)
    note(f"{name}: {result.summary}")
    return result


def unshown(asker: Asker, recording: Recording, note: Callable[[str], object]) -> Result | None:
    """The check which says that the model was not shown the tools, calls or results of this request as they are."""
    request, kinds = recording.request, {finding.kind for finding in recording.faults}
    names = ["offered"] * bool(structured.offered(request.settings) and kinds - {"reasoning_leak", "schema_violation"})
    for name in names + ["history", "encoding"] * uses_tools(request.messages):
        result = _checked(asker, f"tools.{name}", note)
        lacking = name == "offered" and result.status != "pass" and asker.abilities and not asker.abilities.tools
        if result.status == "fail" or lacking or (result.status == "warn" and asker.remote):
            return replace(result, advice=result.advice or "Use a model, or a template, that takes tools.")
    return None


class _Inquiry:
    def __init__(self, endpoint: Backend, recording: Recording, listener: Listener) -> None:
        self.recording, self.listener = recording, listener
        self.found = Explanation(reference=OWN_REPLIES.name, blind_to="a fault in its model file or its runtime")
        self.kinds = [finding.kind for finding in recording.faults if finding.kind in STRUCTURAL]
        self.seen, self.note = " and ".join(dict.fromkeys(self.kinds)).replace("_", " "), self.found.steps.append
        # The address and the key are the caller's: a trace may come from anyone.
        place = {name: getattr(endpoint.settings, name) for name in ("url", "api_key_env", "timeout")}
        seed = recording.prompt.seed if recording.prompt else None
        room = max(256, 2 * (recording.completion_tokens or len(recording.tokens)))
        settings = recording.request.settings.changed(place, seed=seed, max_tokens=room)
        self.heard = Heard(replace(recording.request, settings=settings, scored=False), recording)
        self.asker = Asker(endpoint, Settings(**settings.values("Model"), temperature=0, seed=1, thinking="off"))

    def blame(self, verdict: Verdict, culprit: Culprit, summary: str, advice: str, setting: str | None = None) -> bool:
        self.found.culprit = culprit
        return self.found.conclude(verdict, summary, advice, setting)

    def again(self, label: str, stream: bool = True, **values: object) -> bool:
        """Whether the request gives a clean reply now."""
        self.listener(Progress(f"Sending it again, {label}"))
        request = self.heard.request
        heard = self.asker.repeat(replace(request, settings=request.settings.changed(values), stream=stream))
        self.note(f"Sent again, {label}: {', '.join(heard.findings) or ('clean' if heard.ended else 'unfinished')}.")
        return heard.ended and not heard.findings

    def parser(self) -> bool:
        offered = structured.offered(self.heard.request.settings)
        if (offered or "empty_reply" in self.kinds) and (how := tools.lost(self.asker, self.heard)):
            what = "made a call" if offered else "wrote a reply"
            return self.blame("server", "parser", f"The model {what}, and the server lost it: {how}.", _PARSER)
        if tools.misplaced(self.heard):
            return self.blame("server", "parser", "The server took the JSON for reasoning.", "Try --thinking off.")
        if "reasoning_leak" in self.kinds and not any(map(is_apart, self.recording.parts)):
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

    def repetition(self) -> bool:
        settings = self.heard.request.settings
        if self.again("as it was"):
            self.note("The fault does not come back, so changing one thing would prove nothing.")
            summary = f"The {self.seen} came once and not again: an unlucky draw, unless the server's state varies."
            return self.blame("sampling", "sampler", summary, "Regenerate.", "seed")
        if self.again("not streamed", stream=False) and not self.again("streamed once more"):
            return self.blame("server", "parser", f"The {self.seen} comes only in a streamed reply.", _PARSER)
        names = [name for name in named("Sampling") if name not in ("seed", "max_tokens", "temperature")]
        plain = {name: SPECS[name].default for name in names if getattr(settings, name) != SPECS[name].default}
        if (plain or settings.temperature) and self.again("greedily, with default sampling", temperature=0, **plain):
            changed = [*plain, *["temperature"] * bool(settings.temperature)]
            summary = f"Sampling causes the {self.seen}: without {', '.join(changed)}, the reply is clean."
            return self.blame("sampling", "sampler", summary, "Bring those back one at a time.", changed[0])
        if "schema_violation" in self.kinds:
            summary = "The server enforces a simple schema, and not this one."
            return self.blame("server", "sampler", summary, "Its grammar may leave out a keyword: simplify the schema.")
        return False


def explain(endpoint: Backend, recording: Recording, listener: Listener) -> Explanation:
    inquiry = _Inquiry(endpoint, recording, listener)
    inquiry.note(f"The reply shows {inquiry.seen}.")
    listener(Progress("Checking the server"))
    if not (inquiry.parser() or inquiry.template() or inquiry.enforcement() or inquiry.repetition()):
        summary = f"The {inquiry.seen} is the model's own, as far as the server shows: greedy and unstreamed, it stays."
        inquiry.blame("model", "model", summary, "Rephrase the request, constrain the reply, or use a larger model.")
    return inquiry.found
