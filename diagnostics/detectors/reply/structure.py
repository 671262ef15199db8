"""A whole reply against what was asked for: its calls, its schema, and that it says anything."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokenglass.configs import Settings, one_line
from tokenglass.diagnostics.detectors.findings import KINDS, Finding
from tokenglass.diagnostics.detectors.reply.call_loop import call_loop
from tokenglass.diagnostics.detectors.reply.leaks import call_leak, reasoning_leak
from tokenglass.diagnostics.detectors.reply.stop_strings import ignored
from tokenglass.diagnostics.detectors.window import excerpt
from tokenglass.engine import Request, structured
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import parse_json
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import Part, Reasoning, Text, split

_STARTS_JSON = re.compile(r'[{\["\d-]|(?:t|tr|tru|true|f|fa|fal|fals|false|n|nu|nul|null)\s*\Z')
_RUN_WHY = "Run `tokenglass why`."
_MARKERS_BEFORE_A_LEAK = 40  # characters before a leak in which a control token is still a part of it


class SchemaChecker:
    """Validates the JSON in one reply, within one time limit. `unchecked` says what that left out, in sentences."""

    def __init__(self) -> None:
        self.unchecked: list[str] = []
        self._deadline: float | None = None

    def misfit(self, text: str, schema: dict[str, Any], what: str = "The answer") -> str | None:
        """What is wrong with this JSON, as the rest of a sentence. `what` is the subject of those in `unchecked`."""
        from tokenglass.diagnostics.detectors.reply import validation  # jsonschema is slow to import

        if self._deadline is None:
            self._deadline = validation.deadline()
        problem, skip_reasons = validation.misfit(text, schema, self._deadline)
        for reason in dict.fromkeys(skip_reasons):
            sentence = f"{what} was not fully checked against its schema: {reason}."
            if sentence not in self.unchecked:
                self.unchecked.append(sentence)
        return problem


def structural_findings(
    parts: Sequence[Part],
    request: Request | None,
    ended: bool | None,
    opened: int = 0,
    reported: object = None,
    schemas: SchemaChecker | None = None,
) -> list[Finding]:
    """The structural findings in a reply: leaks, bad calls, and an answer that is missing or breaks its schema.

    `ended` says whether the reply is whole, if that is known, and `reported` is a server's finish_reason. The first
    `opened` characters of the parts are the prompt's, and spans do not count them. Pass `schemas` to learn what was
    left unchecked.
    """
    request = request or Request([], Settings())
    settings = request.settings
    schemas = schemas or SchemaChecker()

    findings = list(_leaks(parts, request, ended))
    findings += _bad_calls(parts, settings, ended, schemas)
    length = sum(len(str(part)) for part in parts)
    findings += _forbidden_calls(calls_in(parts), settings, length)
    findings += call_loop(request.messages, [call for call in calls_in(parts) if call.closed], length)
    began_a_call = any(isinstance(part, ToolCall) for part in parts)
    may_be_whole = ended is not False
    if may_be_whole and not findings and not began_a_call:
        findings += _bad_answer(parts, settings, ended, reported, schemas)
    elif not findings and not began_a_call:
        findings += _unconstrained_start(parts, settings)
    return [
        replace(finding, start=max(0, finding.start - opened), end=max(0, finding.end - opened)) for finding in findings
    ]


def merge_findings(findings: list[Finding], structural: list[Finding]) -> list[Finding]:
    """Both lists, ordered by start. The control tokens in a leaked call or reasoning are no finding of their own."""
    leaks = [finding for finding in structural if KINDS[finding.kind].covers_control_tokens]
    kept = [finding for finding in findings if not _is_marker_of_a_leak(finding, leaks)]
    return sorted(kept + structural, key=lambda finding: finding.start)


def _is_marker_of_a_leak(finding: Finding, leaks: list[Finding]) -> bool:
    if finding.kind != "special_token_leak":
        return False
    return any(leak.start - _MARKERS_BEFORE_A_LEAK <= finding.start < leak.end for leak in leaks)


def _only(kind: type[Text | Reasoning], parts: Sequence[Part]) -> str:
    """The reply's text with newlines in place of every other kind of part, so that indexes still hold."""
    return "".join(str(part) if isinstance(part, kind) else "\n" * len(str(part)) for part in parts)


def _leaks(parts: Sequence[Part], request: Request, ended: bool | None) -> Iterator[Finding]:
    """Reasoning or a call in the answer; and a call in the reasoning, if the reply has nothing else."""
    prompt = "\n".join(message.content for message in request.with_system() if message.role != "assistant")
    tools = structured.functions(request.settings)
    answer = _only(Text, parts)
    for leak in (reasoning_leak(answer, prompt), call_leak(answer, tools, prompt)):
        if leak:
            yield leak
    if ended and tools and not calls_in(parts) and not split(parts).answer.strip():
        leak = call_leak(_only(Reasoning, parts), tools)
        if leak:
            yield replace(leak, cause="The call is inside the reasoning, where no parser looks for one.")


def _bad_calls(
    parts: Sequence[Part], settings: Settings, ended: bool | None, schemas: SchemaChecker
) -> Iterator[Finding]:
    """A finding for each call that is wrong. One that the end of the reply cut short is not judged."""
    start = 0
    for part in parts:
        if isinstance(part, ToolCall) and (part.closed or ended):
            fault = _wrong_tool(part, settings) or _wrong_arguments(part, settings, schemas)
            if fault:
                yield Finding(
                    "bad_tool_call",
                    start,
                    start + len(part.text),
                    message=f"{fault}.",
                    cause="The model wrote it so, or the parser damaged it.",
                    advice="Run `tokenglass why`. --tool-choice required holds a call to its schema.",
                )
        start += len(str(part))


def _wrong_tool(call: ToolCall, settings: Settings) -> str | None:
    """Why the call may not use the tool that it names, as a sentence without its full stop."""
    if not call.name:
        return "A call names no tool"
    functions = structured.functions(settings)
    name = one_line(call.name, 60)
    if functions and call.name not in functions:
        return f"There is no tool {name!r}; there are {one_line(', '.join(functions), 120)}"
    return None


def _forbidden_calls(calls: list[ToolCall], settings: Settings, length: int) -> Iterator[Finding]:
    """A finding if a tool that exists is called against the tool choice."""
    for call in calls:
        if settings.tool_choice not in ("auto", "required", call.name) and not _wrong_tool(call, settings):
            message = f"The tool {excerpt(call.name)} is called, and `tool_choice` is {excerpt(settings.tool_choice)}."
            yield ignored("tool_choice", message, length, length)
            return


def _wrong_arguments(call: ToolCall, settings: Settings, schemas: SchemaChecker) -> str | None:
    """What is wrong with a call of a tool that may be called, as a sentence without its full stop."""
    name = one_line(call.name, 60)
    if is_encoded_twice(call, settings):
        return f"The arguments of {name} are encoded twice: they are a string, not an object"
    functions = structured.functions(settings)
    schema = functions[call.name]["parameters"] if functions else {"type": "object"}
    subject = f"The call of {name}"
    problem = schemas.misfit(call.arguments or "{}", schema, subject)
    if problem:
        return f"{subject} {problem}"
    if not call.closed:
        return f"{subject} is never closed"
    return None


def is_encoded_twice(call: ToolCall, settings: Settings) -> bool:
    """Whether a call names a tool that it may call, and has a JSON string for its arguments in place of an object."""
    try:
        arguments = parse_json(call.arguments)
    except ValueError:
        return False
    return isinstance(arguments, str) and not _wrong_tool(call, settings)


def _bad_answer(
    parts: Sequence[Part], settings: Settings, ended: bool | None, reported: object, schemas: SchemaChecker
) -> Iterator[Finding]:
    """What is wrong with a reply that has no call: one was due, or its answer is missing or breaks the schema."""
    length = sum(len(str(part)) for part in parts)
    answer = split(parts).answer
    if reported == "tool_calls":
        message = "The finish_reason is tool_calls, with no call."
        cause = "The server's parser began a call and lost it."
        yield Finding("bad_tool_call", 0, length, message, cause, _RUN_WHY)
    elif not answer.strip():
        if ended and not settings.raw and not settings.grammar:
            cause = "The model ended its turn at once, a stop string matched, or a parser swallowed the text."
            yield Finding("empty_reply", 0, length, _describe_emptiness(parts), cause, _RUN_WHY)
    elif structured.must_call(settings):
        yield ignored("tool_choice", "`tool_choice` requires a call, and there is none.", 0, length)
    elif settings.json_schema:
        problem = schemas.misfit(answer, json.loads(settings.json_schema))
        if problem:
            yield _schema_violation(parts, problem)


def _unconstrained_start(parts: Sequence[Part], settings: Settings) -> Iterator[Finding]:
    """A reply that was cut short still breaks its schema if no JSON begins as it does."""
    answer = split(parts).answer.lstrip()
    if settings.json_schema and answer and not _STARTS_JSON.match(answer):
        yield _schema_violation(parts, "does not begin as JSON")


def _describe_emptiness(parts: Sequence[Part]) -> str:
    reasoning, _, reasoning_is_open = split(parts)
    if reasoning_is_open:
        return "The reply ends inside its reasoning."
    if reasoning:
        return "The reply has only reasoning."
    return "The reply is empty."


def _schema_violation(parts: Sequence[Part], problem: str) -> Finding:
    """A finding that spans the answer, without the whitespace around it."""
    answer = _only(Text, parts)
    return Finding(
        "schema_violation",
        start=len(answer) - len(answer.lstrip()),
        end=len(answer.rstrip()),
        message=f"The answer {problem}.",
        cause="The schema was not enforced while sampling, or something cut or changed the text afterwards.",
        advice="Run `tokenglass why`, or `tokenglass doctor --only tools.schema`.",
    )
