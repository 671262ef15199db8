"""What a chat template can do with tools and reasoning. It runs in the worker, where a template can be timed out."""

from dataclasses import dataclass

from tokenglass.configs import Settings
from tokenglass.engine import structured
from tokenglass.engine.markers import MARKERS
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.framing import derive
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import parse
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.text.tooling import tooling
from tokenglass.engine.worker.lab import Lab


@dataclass
class Abilities:
    tools: bool  # it shows them
    calls: bool
    results: bool
    reads_tools: bool  # its source has code for them, whether or not that works
    reads_calls: bool
    reasons: bool
    switches: bool
    sign: str | None = None  # what shows that the model has learnt tools, whatever this template does


def of_source(lab: Lab, source: str) -> Abilities:
    tools = tooling(template := conventions(source))
    reasons = bool(derive(template).pairs or template.switch["off"]) or any(end in source for _, end in MARKERS)
    shown = bool(tools.variable), tools.shows_calls, tools.shows_results
    reads = "tools" in template.names, any(key in source for key in (".tool_calls", "'tool_calls'", '"tool_calls"'))
    return Abilities(*shown, *reads, reasons, bool(template.switch["off"]))


def of_model(lab: Lab, settings: Settings) -> Abilities:
    with lab.vocabulary(settings) as vocab:
        metadata = lab.header(settings).metadata
        found = of_source(lab, Prompter(vocab, metadata).source(settings))
        marks = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call>", "<|tool_call_start|>")
        own = next((mark for mark in marks if len(vocab.encode(mark, parse_special=True)) == 1), None)
    found.sign = own and f"the vocabulary has {own}"
    if settings.template and of_source(lab, str(metadata.get("tokenizer.chat_template", ""))).tools:
        found.reads_tools, found.sign = True, "the model's own template shows them"
    return found


def calls_well(lab: Lab, source: str, settings: Settings, text: str) -> bool:
    """Whether a text holds a whole call in the format of this template."""
    framing = tooling(template := conventions(source)).framing(derive(template), structured.offered(settings))
    return any(call.closed and call.values is not None for call in calls_in(parse(text, framing=framing)))
