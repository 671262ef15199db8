"""The `tools` group, for a local model or a server: what the model is shown, and what becomes of its calls."""

import functools
import json
from collections.abc import Callable
from typing import Any

from tokenglass.diagnostics.detectors.reply.leaks import MARKED_CALL
from tokenglass.diagnostics.detectors.reply.structure import Schemas, is_encoded_twice
from tokenglass.diagnostics.doctor.chat.asker import Asker, Heard
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import ContextFull, InputError, Message
from tokenglass.engine.remote.errors import Refused, TooLong
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import ToolResult, split

_QUESTION, _ID = "What is the weather in Paris now? Use the tool.", "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"mood": {"enum": ["calm", "wild"]}}, "required": ["mood"]}
_TEMPLATE = "Use a template that has tools, with --chat-template-file."
_PARSER = "Give the server a template whose calls it can parse, or the right tool parser; llama-server needs --jinja."


def _tools(description: str = "Get the current weather in a city.") -> dict[str, Any]:
    city = {"type": "string", "description": "The city's name."}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    return {"tools": json.dumps([{"name": "get_weather", "description": description, "parameters": parameters}])}


def _exchange(city: str = "Paris", weather: str = "Rain") -> tuple[list[Message], dict[str, Any]]:
    called = Message("assistant", [ToolCall("get_weather", json.dumps({"city": city}), _ID)])
    return [Message("user", _QUESTION), called, Message("tool", [ToolResult(weather, _ID)])], _tools()


def _refusable(check: Callable[[Asker], Result]) -> Callable[[Asker], Result]:
    """A server that says no to a feature misleads nobody. One that breaks on it fails."""

    @functools.wraps(check)
    def guarded(asker: Asker) -> Result:
        try:
            return check(asker)
        except TooLong as error:
            raise Inconclusive(f"The context is too small for this check: {error}.") from None
        except Refused as error:
            if error.status not in (400, 422, 501) and "jinja" not in error.detail:
                raise
            status: Any = "warn" if check.__name__ in ("offered", "history") else "skip"
            return Result(status, f"The request is refused: {error}.", {"refused": True}, _PARSER)
        except (ContextFull, Inconclusive):
            raise
        except InputError as error:
            if asker.remote or check.__name__ not in ("offered", "history"):
                raise Inconclusive(f"It cannot be asked: {error}.") from None
            return Result("fail", f"With tools, {error}.", {"key": "tokenizer.chat_template"}, _TEMPLATE)

    return guarded


@_refusable
def offered(asker: Asker) -> Result:
    can = asker.abilities
    if asker.reaches("walrus", lambda word: ([Message("user", "Hello")], _tools(word))):
        return Result("pass", "The tools reach the model.")
    if not can:
        return Result(
            "warn", "The server takes tools without an error, and the prompt does not show them.", {}, _PARSER
        )
    if can.tools:
        return Result("fail", "The server's template shows tools, and its prompt does not.", {}, _PARSER)
    if can.reads_tools:
        return Result(
            "fail", f"The template does not show the tools, though {can.sign or 'it reads them'}.", {}, _TEMPLATE
        )
    if sign := can.sign or ("it shows calls" if can.calls else None):
        return Result("warn", f"The template does not show the tools, though {sign}.", {}, _TEMPLATE)
    return Result("skip", "The template takes no tools.")


def _needs_tools(asker: Asker) -> None:
    if (found := asker.once(offered)).status != "pass":
        raise Inconclusive(found.summary if found.status == "skip" else "The tools do not reach the model.")


@_refusable
def history(asker: Asker) -> Result:
    _needs_tools(asker)
    can = asker.abilities
    calls = asker.reaches("Zanzibar", lambda word: _exchange(city=word))
    results = asker.reaches("Drizzle", lambda word: _exchange(weather=word))
    if can and not asker.remote:  # Tokenglass writes in as text what the template leaves out
        calls, results = calls and can.calls, results and can.results
    evidence = {"calls": calls, "results": results}
    if not results:
        return Result("fail", "The template drops a tool's result.", evidence, _TEMPLATE)
    if not calls and can and can.reads_calls:
        return Result(
            "fail", "Earlier calls do not reach the model, though the template reads them.", evidence, _TEMPLATE
        )
    if not calls:
        advice = "Through a server, the model sees a result and not the call that it answers. " + _TEMPLATE
        return Result("warn", "The template has no place for earlier calls.", evidence, advice)
    return Result("pass", "An earlier call and its result reach the model.", evidence)


@_refusable
def encoding(asker: Asker) -> Result:
    _needs_tools(asker)
    messages, values = _exchange("Zanzibar")
    if (prompt := asker.prompt(messages, **values)) is None or "Zanzibar" not in prompt:
        raise Inconclusive("The server does not show its prompt." if prompt is None else "Earlier calls are not shown.")
    at = prompt.index("Zanzibar")
    evidence = {"prompt": (shown := prompt[max(0, at - 80) : at + 40])}
    if '\\"Zanzibar\\"' in shown:
        advice = "The model will copy that. The template must take arguments as an object, and encode them once."
        return Result("fail", "The arguments of an earlier call are encoded twice in the prompt.", evidence, advice)
    if "{'city':" in shown:
        return Result("warn", "Earlier arguments are shown as Python writes them, not as JSON.", evidence, _TEMPLATE)
    return Result("pass", "The arguments of an earlier call are encoded once.", evidence)


def lost(asker: Asker, heard: Heard) -> str | None:
    """The evidence that the model made a call which did not come back as one."""
    reply = heard.reply
    if not asker.remote:
        return None
    if reply.calls:
        twice = any(is_encoded_twice(call, heard.request.settings) for call in reply.calls)
        return "its arguments are encoded twice" if twice else None
    if "tool_call_leak" in heard.findings:
        known, marked = asker.in_format(heard), MARKED_CALL.search(heard.answer)
        return "it came back as text" if known or (known is None and marked) else None
    if reply.done and reply.done.reported == "tool_calls":
        return "the finish_reason is tool_calls, and no call came"
    if not heard.ended:
        return None
    if not reply.text.strip() and (reply.completion_tokens or 0) >= 8:
        return f"the server counts {reply.completion_tokens} tokens, and sent nothing"
    if not heard.answer and asker.unparsed(heard):
        return "the reply is empty, and the same prompt gives a call as a plain completion"
    return None


@_refusable
def call(asker: Asker) -> Result:
    _needs_tools(asker)
    heard = asker.ask(_QUESTION, **_tools())
    evidence, bad = heard.evidence(), heard.findings.get("bad_tool_call")
    if how := lost(asker, heard):
        return Result("fail", f"The model made a call, and it was lost: {how}.", evidence, _PARSER)
    if heard.reply.calls and heard.ended and evidence["finish_reason"] != "tool_calls":
        summary = f"A call comes with the finish_reason {evidence['finish_reason']!r}, not 'tool_calls'."
        return Result("fail", summary, evidence, "Agents read that to know that a tool must run.")
    weak = "--tool-choice required holds it to the format; otherwise, use a stronger model."
    if bad or "tool_call_leak" in heard.findings:
        seen = bad.message if bad else "It wrote a call as text, in no format that the parser is known to take."
        return Result("warn", f"The model is weak at calls. {seen}", evidence, weak)
    if not heard.reply.calls:
        return Result("warn", "The model made no call, so none was lost: it may be too weak for tools.", evidence, weak)
    return Result("pass", "A call comes back as a call, with the finish_reason tool_calls.", evidence)


def _outline(heard: Heard) -> object:
    """Without the ids, and the spacing of the JSON."""
    calls = [(call.name, call.values) for call in heard.reply.calls]
    return calls, sorted(heard.findings), heard.evidence()["finish_reason"]


@_refusable
def stream(asker: Asker) -> Result:
    _needs_tools(asker)
    streamed, whole = (asker.ask(_QUESTION, mode, **_tools()) for mode in (True, False))
    evidence = {"streamed": streamed.evidence(), "whole": whole.evidence()}
    if not streamed.reply.calls and not whole.reply.calls:
        raise Inconclusive("Neither reply holds a call.")
    if _outline(streamed) == _outline(whole):
        return Result("pass", "A call is the same streamed and whole.", evidence)
    again = [asker.ask(_QUESTION, mode, True, **_tools()) for mode in (True, False)]
    if [each.evidence() for each in again] != [*evidence.values()]:
        raise Inconclusive("Replies to one request vary, so the two ways cannot be compared.")
    return Result("fail", "A call differs between a streamed and a whole reply, each time.", evidence, _PARSER)


@_refusable
def required(asker: Asker) -> Result:
    _needs_tools(asker)
    heard = asker.ask("Say hello.", tool_choice="required", **_tools())
    if heard.reply.calls and not heard.findings:
        return Result("pass", "A required call is made, unasked.", heard.evidence())
    if not heard.ended:
        raise Inconclusive("The reply reached the token limit before a call.")
    return asker.unenforced("With tool_choice required, no valid call came.", heard)


def misplaced(heard: Heard) -> bool:
    """Whether the answer that a schema asked for came as the reasoning."""
    schema, thought = heard.request.settings.json_schema, split(heard.reply.parts).reasoning
    if not schema or heard.answer:
        return False
    schemas = Schemas()
    return not schemas.misfit(thought, json.loads(schema)) and not schemas.unchecked


@_refusable
def schema(asker: Asker) -> Result:
    _ = asker.abilities
    heard = asker.ask("Write a line about the sea.", json_schema=json.dumps(_SCHEMA | {"additionalProperties": False}))
    if "schema_violation" in heard.findings or heard.answer[:1] not in ("", "{"):
        return asker.unenforced("A JSON schema is not enforced.", heard)
    if asker.remote and heard.ended and misplaced(heard):
        return Result(
            "fail", "The schema's JSON arrives as reasoning, and the content is empty.", heard.evidence(), _PARSER
        )
    if not heard.ended or heard.findings:
        raise Inconclusive("The reply did not come to a whole answer.")
    return Result("pass", "A JSON schema is enforced.", heard.evidence())


CHECKS = group("tools", offered, history, encoding, call, stream, required, schema)
