"""A whole reply against what was asked for: its calls, its schema, and that it says anything."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tokenglass.configs import Settings, one_line
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.reply.leaks import call_leak, reasoning_leak
from tokenglass.engine import Request, structured
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import loaded
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import Part, Reasoning, Text, split

_BAD_CALL = (
    "The model wrote it so, or the parser damaged it.",
    "Run `tokenglass why`. --tool-choice required holds a call to its schema.",
)
_UNENFORCED = (
    "The schema was not enforced while sampling, or something cut or changed the text afterwards.",
    "Run `tokenglass why`, or `tokenglass doctor --only tools.schema`.",
)


class Schemas:
    """Validates the JSON in one reply, within one time limit. `unchecked` says what that left out, in sentences."""

    def __init__(self) -> None:
        self.unchecked: list[str] = []
        self._deadline: float | None = None

    def misfit(self, text: str, schema: dict[str, Any], what: str = "The answer") -> str | None:
        """What is wrong with this JSON, as the rest of a sentence."""
        from tokenglass.diagnostics.detectors.reply import validation  # jsonschema is slow to import

        self._deadline = self._deadline or validation.deadline()
        wrong, reasons = validation.misfit(text, schema, self._deadline)
        for reason in dict.fromkeys(reasons):
            sentence = f"{what} was not fully checked against its schema: {reason}."
            if sentence not in self.unchecked:
                self.unchecked.append(sentence)
        return wrong


def is_encoded_twice(call: ToolCall, settings: Settings) -> bool:
    """Whether a call names a tool that it may call, and has a JSON string for its arguments in place of an object."""
    if _wrong_tool(call, settings):
        return False
    try:
        return isinstance(loaded(call.arguments), str)
    except ValueError:
        return False


def _wrong_tool(call: ToolCall, settings: Settings) -> str | None:
    functions, name = structured.functions(settings), one_line(call.name, 60)
    if not call.name:
        return "A call names no tool"
    if functions and call.name not in functions:
        return f"There is no tool {name!r}; there are {one_line(', '.join(functions), 120)}"
    if settings.tool_choice not in ("auto", "required", call.name):
        return f"{name} was called, and the tool choice was {one_line(settings.tool_choice, 60)}"
    return None


def _fault(call: ToolCall, settings: Settings, schemas: Schemas) -> str | None:
    functions, name = structured.functions(settings), one_line(call.name, 60)
    if wrong := _wrong_tool(call, settings):
        return wrong
    if is_encoded_twice(call, settings):
        return f"The arguments of {name} are encoded twice: they are a string, not an object"
    schema = functions[call.name]["parameters"] if functions else {"type": "object"}
    wrong = schemas.misfit(call.arguments or "{}", schema, f"The call of {name}")
    if not wrong and not call.closed:
        wrong = "is never closed"
    return wrong and f"The call of {name} {wrong}"


def _findings(
    parts: Sequence[Part], request: Request | None, ended: bool | None, promised: bool, schemas: Schemas
) -> Iterator[Finding]:
    settings, messages = (request.settings, request.with_system()) if request else (Settings(), [])
    said, tools = "\n".join(m.content for m in messages if m.role != "assistant"), structured.functions(settings)
    starts, calls = [0, *accumulate(len(str(part)) for part in parts)], calls_in(parts)
    shown = "".join(part.text if isinstance(part, Text) else "\n" * len(str(part)) for part in parts)
    thought, answer, still_open = split(parts)

    leaks = list(filter(None, [reasoning_leak(shown, said), call_leak(shown, tools, said)]))
    inside = "".join(str(part) if isinstance(part, Reasoning) else "\n" * len(str(part)) for part in parts)
    if ended and tools and not calls and not answer.strip() and (leak := call_leak(inside, tools)):
        leaks.append(replace(leak, cause="The call is inside the reasoning, where no parser looks for one."))
    yield from leaks
    for part, start in zip(parts, starts, strict=False):
        if isinstance(part, ToolCall) and (part.closed or ended) and (fault := _fault(part, settings, schemas)):
            yield Finding("bad_tool_call", start, start + len(part.text), f"{fault}.", *_BAD_CALL)
    if ended is False or leaks or any(isinstance(part, ToolCall) for part in parts):
        return
    if promised:
        cause, advice = "The server's parser began a call and lost it.", "Run `tokenglass why`."
        yield Finding("bad_tool_call", 0, starts[-1], "The finish_reason is tool_calls, with no call.", cause, advice)
    elif not answer.strip():
        if ended and not settings.raw and not settings.grammar:
            what = "ends inside its reasoning" if still_open else "has only reasoning" if thought else "is empty"
            cause = "The model ended its turn at once, a stop string matched, or a parser swallowed the text."
            yield Finding("empty_reply", 0, starts[-1], f"The reply {what}.", cause, "Run `tokenglass why`.")
    elif structured.must_call(settings):
        cause, advice = "The tool choice was not enforced.", "Run `tokenglass doctor --only tools.required`."
        yield Finding("bad_tool_call", 0, starts[-1], "A tool call was required, and there is none.", cause, advice)
    elif settings.json_schema and (wrong := schemas.misfit(answer, json.loads(settings.json_schema))):
        start = len(shown) - len(shown.lstrip())
        yield Finding("schema_violation", start, len(shown.rstrip()), f"The answer {wrong}.", *_UNENFORCED)


def judge(
    parts: Sequence[Part],
    request: Request | None,
    ended: bool | None,
    opened: int = 0,
    reported: object = None,
    schemas: Schemas | None = None,
) -> list[Finding]:
    """`ended` says whether the reply is whole, if that is known, and `reported` is a server's finish_reason.

    The first `opened` characters of the parts are the prompt's. Pass `schemas` to learn what was left unchecked.
    """
    found = _findings(parts, request, ended, reported == "tool_calls", schemas or Schemas())
    return [replace(each, start=max(0, each.start - opened), end=max(0, each.end - opened)) for each in found]


def merged(findings: list[Finding], structural: list[Finding]) -> list[Finding]:
    """In order. The control tokens in a leak are no finding of their own."""
    leaks = [each for each in structural if each.kind.endswith("_leak")]
    kept = [
        each
        for each in findings
        if each.kind != "special_token_leak" or not any(leak.start - 40 <= each.start < leak.end for leak in leaks)
    ]
    return sorted(kept + structural, key=lambda finding: finding.start)
