"""Jobs that find what a chat template can do with tools and reasoning.

They run in the worker, where a template that never ends can be timed out.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenglass.configs import Settings
from tokenglass.engine import structured
from tokenglass.engine.markers import MARKERS
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import parse
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.text.reply_markers import derive_framing
from tokenglass.engine.text.tool_conventions import tooling

if TYPE_CHECKING:  # a server's template is read also where llama.cpp does not load
    from tokenglass.engine.worker.lab import Lab, Vocab

_WAYS_TO_READ_CALLS = (".tool_calls", "'tool_calls'", '"tool_calls"')  # in a template's source
_CALL_MARKERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call>", "<|tool_call_start|>")


@dataclass
class Abilities:
    """A template shows what it really puts into the prompt. It reads what it has code for, working or not."""

    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    reads_tools: bool
    reads_calls: bool
    has_reasoning: bool
    has_reasoning_switch: bool
    sign_of_tools: str | None = None  # what suggests that the model has learnt tools, whatever this template does


def of_source(lab: "Lab", source: str) -> Abilities:
    """The abilities of the template with this source."""
    template = conventions(source)
    tools = tooling(template)
    frames_reasoning = bool(derive_framing(template).pairs)
    has_switch = bool(template.switch["off"])
    mentions_reasoning = any(closing_marker in source for _, closing_marker in MARKERS)
    return Abilities(
        shows_tools=bool(tools.variable),
        shows_calls=tools.shows_calls,
        shows_results=tools.shows_results,
        reads_tools="tools" in template.names,
        reads_calls=any(spelling in source for spelling in _WAYS_TO_READ_CALLS),
        has_reasoning=frames_reasoning or has_switch or mentions_reasoning,
        has_reasoning_switch=has_switch,
    )


def of_model(lab: "Lab", settings: Settings) -> Abilities:
    """The abilities of the template that a local model runs with, and any sign that the model has learnt tools."""
    with lab.vocabulary(settings) as vocab:
        metadata = lab.header(settings).metadata
        abilities = of_source(lab, Prompter(vocab, metadata).source(settings))
        call_token = _call_token(vocab)
    if call_token:
        abilities.sign_of_tools = f"the vocabulary has {call_token}"
    if settings.template:
        file_template = str(metadata.get("tokenizer.chat_template", ""))
        if of_source(lab, file_template).shows_tools:
            abilities.reads_tools = True
            abilities.sign_of_tools = "the model's own template shows them"
    return abilities


def _call_token(vocab: "Vocab") -> str | None:
    """A marker of tool calls that is a single token in this vocabulary."""
    for marker in _CALL_MARKERS:
        if len(vocab.encode(marker, parse_special=True)) == 1:
            return marker
    return None


def holds_call(lab: "Lab", source: str, settings: Settings, text: str) -> bool:
    """Whether a text holds a whole call in the format of the template with this source."""
    template = conventions(source)
    framing = tooling(template).framing(derive_framing(template), structured.offered(settings))
    calls = calls_in(parse(text, framing=framing))
    return any(call.closed and call.values is not None for call in calls)
