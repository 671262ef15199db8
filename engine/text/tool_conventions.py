"""How a chat template takes tools, calls and results, found by rendering made-up ones with it.

The method is that of `conventions.py`. A tool named FUNA is offered, a turn calls it with {"KEYA": "VALA", ...}, and
the tool answers RESULT0. If the rendered text has no VALA, the template has no place for calls. If it has `\\"KEYA\\"`,
it encoded the arguments a second time, and wants them as an object. `call_format.py` reads the model's own format for
calls off the same renderings.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product

from tokenglass.engine.markers import CallMarkers, Framing
from tokenglass.engine.text.call_format import (
    SAMPLE_ARGUMENTS,
    SAMPLE_IDS,
    SAMPLE_NAMES,
    SAMPLE_NUMBER,
    SampleTurns,
    assumed_call_format,
    derive_call_format,
    remark_leads,
)
from tokenglass.engine.text.calls import SHORT_ID_PATTERN, ToolCall, short_id
from tokenglass.engine.text.conventions import ANSWER, ANSWERED, ASKED, THOUGHT, Conventions, Record, after_question
from tokenglass.engine.text.literals import to_json
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import split
from tokenglass.engine.text.reply_markers import derive_framing
from tokenglass.engine.text.schema_types import json_types

_RESULT = "RESULT0"
_SAMPLE_VALUE = SAMPLE_ARGUMENTS["KEYA"]
_MISPRINTED_CALL = re.compile(
    r"""
      \\"KEYA   # JSON text that was encoded again
    | 'KEYA'    # a dict, as Python prints it
    | None      # a missing content, as Python prints it
    """,
    re.VERBOSE,
)


def _sample_tool(name: str, parameters: Record) -> Record:
    return {
        "type": "function",
        "function": {"name": name, "description": "A", "parameters": {"type": "object", **parameters}},
    }


_SAMPLE_PROPERTIES = {key: {"type": "string", "description": "A"} for key in SAMPLE_ARGUMENTS}
_SAMPLE_TOOLS = [_sample_tool(name, {"properties": _SAMPLE_PROPERTIES, "required": []}) for name in SAMPLE_NAMES]
_UNDESCRIBED_TOOL = _sample_tool(SAMPLE_NAMES[0], {"properties": {"a": {}}})


class ToolConventions:
    """What one template can show of tools, and in which shape it takes them. Get it from `tooling`, which caches it."""

    def __init__(self, template: Conventions) -> None:
        self.template = template

        # The shape that the template takes. Each probe renders with what is known so far.
        self._needs_described_parameters = False
        self._needs_short_ids = False
        self._arguments_as_text = False  # JSON text, and not an object
        self.no_content: str | None = ""  # the content of a turn that only calls
        self.variable = self._probe_variable()  # the one that shows the tools, or None if none does
        self._needs_described_parameters = template.probe([ASKED], self.offer([_UNDESCRIBED_TOOL])) is None
        self._probe_call_shape()

        # What it shows.
        exchange = self._render_exchange()
        self.shows_results = _RESULT in exchange
        self.shows_text_with_calls = ANSWER in exchange and _SAMPLE_VALUE in exchange
        self.shows_parallel_calls = self._render_calls([SAMPLE_ARGUMENTS] * 2).count(_SAMPLE_VALUE) > 1

        # What it refuses. gpt-oss's fails on a turn that has reasoning, a text and calls.
        self.refuses_reasoning_with_text = False
        if exchange and template.reasoning_field:
            self.refuses_reasoning_with_text = not self._render_exchange(more={template.reasoning_field: THOUGHT})
        if self.shows_results:
            self._needs_short_ids = _RESULT not in self._render_exchange(call_id=f"call_{SAMPLE_IDS[0]}")

    def _probe_variable(self) -> str | None:
        """Find the variable through which the template shows the tools."""
        for name in ("tools", "xml_tools", "functions"):
            prompt = self.template.probe([ASKED], {name: _variable_value(name, _SAMPLE_TOOLS)}) or ""
            if SAMPLE_NAMES[0] in prompt:
                return name
        return None

    def _probe_call_shape(self) -> None:
        """Settle on the first form of arguments and of missing content with which a call comes out well."""
        for as_text, no_content in product((False, True), (None, "")):
            self._arguments_as_text = as_text
            self.no_content = no_content
            exchange = [ASKED, self._sample_turn([SAMPLE_ARGUMENTS]), _sample_result(SAMPLE_IDS[0])]
            if not self._render(exchange, add_generation_prompt=True):
                continue
            text = self._render_calls([SAMPLE_ARGUMENTS])
            if _SAMPLE_VALUE in text and not _MISPRINTED_CALL.search(text):
                return
        self._arguments_as_text = False
        self.no_content = ""

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template has a place for a past turn's calls."""
        return _SAMPLE_VALUE in self._render_calls([SAMPLE_ARGUMENTS])

    # Tools and calls in the template's shape

    def offer(self, tools: list[Record]) -> Record:
        """The variables that show these tools."""
        if self._needs_described_parameters:
            tools = [_with_described_parameters(tool) for tool in tools]
        variables = {"tools": tools}
        if self.variable:
            return variables | {self.variable: _variable_value(self.variable, tools)}
        return variables

    def call_record(self, call: ToolCall) -> Record:
        """A past call, as an item of its message's `tool_calls`."""
        arguments: str | Record | None = call.values
        if self._arguments_as_text:
            arguments = call.arguments or "{}"
        elif arguments is None:  # a template may loop over the arguments, so they must be an object
            arguments = {"unparsed": call.arguments}
        return {
            "id": self.call_id(call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }

    def call_id(self, given: str) -> str:
        """A call's id in a form that the template takes."""
        if self._needs_short_ids and not re.fullmatch(SHORT_ID_PATTERN, given):
            return short_id(given)
        return given

    # Probes

    def _render(self, records: list[Record], *, add_generation_prompt: bool) -> str:
        """What follows the question, with the sample tools offered and reasoning off. Empty if the template fails."""
        variables = self.offer(_SAMPLE_TOOLS) | self.template.switch["off"]
        return after_question(self.template.probe(records, variables, add_generation_prompt=add_generation_prompt))

    def _sample_turn(self, arguments: list[Record], content: str = "", call_id: str = "") -> Record:
        """An assistant's message with one call for each set of arguments."""
        calls = []
        for name, sample_id, values in zip(SAMPLE_NAMES, SAMPLE_IDS, arguments, strict=False):
            calls.append(self.call_record(ToolCall(name, to_json(values), call_id or sample_id)))
        return {"role": "assistant", "content": content or self.no_content, "tool_calls": calls}

    def _render_calls(self, arguments: list[Record], content: str = "") -> str:
        """Render a finished turn with one call for each set of arguments."""
        return self._render([ASKED, self._sample_turn(arguments, content)], add_generation_prompt=False)

    def _render_exchange(self, call_id: str = SAMPLE_IDS[0], more: Record | None = None) -> str:
        """Render a turn with a text and a call, and then its result. `more` holds further keys for that turn."""
        turn = self._sample_turn([SAMPLE_ARGUMENTS], ANSWER, call_id) if self.shows_calls else ANSWERED
        return self._render([ASKED, turn | (more or {}), _sample_result(call_id)], add_generation_prompt=True)

    # How the model writes calls

    @cached_property
    def derived_format(self) -> CallMarkers | None:
        """The format in which the template writes a past call, or None if it writes none."""
        call_count = len(SAMPLE_NAMES) if self.shows_parallel_calls else 1
        samples = SampleTurns(
            answer=self._render([ASKED, ANSWERED], add_generation_prompt=False),
            calls=self._render_calls([SAMPLE_ARGUMENTS] * call_count),
            answer_and_call=self._render_calls([SAMPLE_ARGUMENTS], content=ANSWER),
            numbers=self._render_calls([dict.fromkeys(SAMPLE_ARGUMENTS, SAMPLE_NUMBER)]),
            booleans=self._render_calls([dict.fromkeys(SAMPLE_ARGUMENTS, True)]),
        )
        return derive_call_format(samples, derive_framing(self.template))

    @cached_property
    def call_format(self) -> CallMarkers:
        """The format in which the model is expected to write calls."""
        return self.derived_format or assumed_call_format(self.template.source)

    def framing(self, plain: Framing, tools: list[Record]) -> Framing:
        """Extend the framing of a reply without tools, so that it also has the calls of these tools."""
        leads = plain.leads + remark_leads(self.call_format)
        return replace(plain, leads=leads, calling=replace(self.call_format, tools=to_json(tools)))

    def notices(self, messages: Sequence[Message], *, tools_offered: bool) -> Iterator[str]:
        """A notice for each of the tools, calls and results that this template has no place for."""
        if tools_offered and not self.variable:
            yield "This template does not show the tools, so the model knows of them only if a message describes them."
        turns = [message for message in messages if message.calls]
        if turns and not self.shows_calls:
            yield "This template has no place for tool calls, so earlier ones go in as the text of their replies."
        elif not self.shows_text_with_calls and any(split(message.parts).answer.strip() for message in turns):
            yield "This template shows a reply's tool calls without the text that came with them."
        if not self.shows_results and any(message.role == "tool" for message in messages):
            yield "This template has no place for tool results, so they go in as the user's messages."


@lru_cache(maxsize=4)
def tooling(template: Conventions) -> ToolConventions:
    """What this template can show of tools."""
    return ToolConventions(template)


def _variable_value(variable: str, tools: list[Record]) -> str | list[Record]:
    """The tools as this variable holds them. `functions` is JSON text."""
    return to_json(tools) if variable == "functions" else tools


def _sample_result(call_id: str) -> Record:
    return {"role": "tool", "content": _RESULT, "tool_call_id": call_id, "name": SAMPLE_NAMES[0]}


def _with_described_parameters(tool: Record) -> Record:
    """The tool with a `required` list, and a type and a description for each parameter. Some templates need them."""
    function = tool["function"]
    properties = {}
    for key, given in function["parameters"]["properties"].items():
        schema = given if isinstance(given, dict) else {}
        json_type = min(json_types(schema) - {"null"}, default="string")
        properties[key] = {"type": json_type, "description": ""} | schema
    parameters = {"required": []} | function["parameters"] | {"properties": properties}
    return tool | {"function": function | {"parameters": parameters}}
