"""The `tools` group, for a local model or a server: what the model is shown, and what becomes of its calls.

A check fails only for a fault of the template or the server. What a weak model does is a warning.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from tokenglass.diagnostics.detectors.reply.leaks import MARKED_CALL, call_leak
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker, is_encoded_twice
from tokenglass.diagnostics.doctor.answer import Answer, commands
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.handles import abilities
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import ContextFull, Engine, InputError, Message, Settings, structured
from tokenglass.engine.remote.errors import Refused, TooLong
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import ToolResult, split

_Chat = tuple[list[Message], dict[str, Any]]  # the messages, and the values of some settings

_REPLY_TOKENS = 80
_REASONING_TOKENS = 16
_QUESTION = "What is the weather in Paris now? Use the tool."
_CALL_ID = "a1b2c3d4e"
_RARE_CITY = "Zanzibar"  # to look for in a prompt
_SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["calm", "wild"]}},
    "required": ["mood"],
    "additionalProperties": False,
}

_FEATURE_REFUSED = (400, 422, 501)  # HTTP statuses
_CHECKS_OF_THE_PROMPT = ("offered", "history")  # these report a refusal of tools, which only makes the others skip
# Where a prompt is hidden, a part of a chat is in it if this many more words there add at least this many tokens.
_ADDED_WORDS = 40
_LEAST_ADDED_TOKENS = 20
_LEAST_LOST_TOKENS = 8  # counted for an empty reply, before a call is taken to be lost

_OPENS_JSON = re.compile(r'\{\s*"')
_USE_ANOTHER_TEMPLATE = "Use a template that has tools, with --chat-template-file."


def _template_advice(client: Client) -> str:
    return client.endpoint.server.template_advice if client.remote else _USE_ANOTHER_TEMPLATE


def _parser_advice(client: Client) -> str:
    """A local model's parser is derived from its template."""
    return client.endpoint.server.tool_parser_advice if client.remote else _USE_ANOTHER_TEMPLATE


def _takes_tool_choice(client: Client) -> bool:
    if not client.remote:
        return True
    requiring = client.settings.changed(tools=_weather_tool(), tool_choice="required")
    return "tool_choice" not in client.endpoint.server.ignored_settings(requiring)


def _weak_model_advice(client: Client) -> str:
    if _takes_tool_choice(client):
        return "--tool-choice required holds it to the format; otherwise, use a stronger model."
    return "Use a stronger model."


def _weather_tool(description: str = "Get the current weather in a city.") -> str:
    """The value of the `tools` setting that offers one tool."""
    city = {"type": "string", "description": "The city's name."}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    return json.dumps([{"name": "get_weather", "description": description, "parameters": parameters}])


def _greeting_with_tool(description: str) -> _Chat:
    """The messages and settings of a chat in which the tool is offered and not needed."""
    return [Message("user", "Hello")], {"tools": _weather_tool(description)}


def _answered_call(*, city: str = "Paris", weather: str = "Rain") -> _Chat:
    """The messages and settings of a chat in which the tool has been called and has given its result."""
    messages = [
        Message("user", _QUESTION),
        Message("assistant", [ToolCall("get_weather", json.dumps({"city": city}), _CALL_ID)]),
        Message("tool", [ToolResult(weather, _CALL_ID)]),
    ]
    return messages, {"tools": _weather_tool()}


def _ask(client: Client, question: str, *, stream: bool = True, **values: Any) -> Answer:
    return client.ask(question, stream=stream, max_tokens=_REPLY_TOKENS, reasoning_budget=_REASONING_TOKENS, **values)


def _ask_for_call(client: Client, *, stream: bool = True) -> Answer:
    return _ask(client, _QUESTION, stream=stream, tools=_weather_tool())


def _reaches_prompt(client: Client, word: str, chat_with: Callable[[str], _Chat]) -> bool:
    """Whether the part of a chat with this word gets into the prompt. If that is hidden, its length must count."""
    messages, values = chat_with(word)
    prompt = client.rendered(messages, **values)
    if prompt is not None:
        return word in prompt

    def prompt_tokens(word_count: int) -> int:
        messages, values = chat_with(" ".join([word] * word_count))
        answer = client.ask_exactly(messages, client.settings.changed(values, max_tokens=1))
        if not answer.reply.prompt_tokens:
            raise Inconclusive("The server shows neither its prompt nor a count of its tokens.")
        return answer.reply.prompt_tokens

    short = prompt_tokens(1)
    long = prompt_tokens(1 + _ADDED_WORDS)
    return long - short >= _LEAST_ADDED_TOKENS


def _unenforced(client: Client, summary: str, response: Answer) -> Result:
    """The result for a constraint that did not hold. Locally that is Tokenglass's own fault, and so no verdict."""
    if not client.remote:
        return Result("skip", summary, response.evidence() | {"error": summary})
    advice = "Check that the field reaches the server's sampler."
    return Result("fail", summary, response.evidence(), advice, commands(response))


def _refusable(check: Callable[[Client], Result]) -> Callable[[Client], Result]:
    """Give a check its result for a request that the server or the template refuses.

    A server that says no to a feature misleads nobody, so it does not fail. One that breaks on the feature does.
    """
    checks_the_prompt = check.__name__ in _CHECKS_OF_THE_PROMPT

    @functools.wraps(check)
    def run(client: Client) -> Result:
        try:
            return check(client)
        except TooLong as error:
            raise Inconclusive(f"The context is too small for this check: {error}.") from None
        except Refused as error:
            if error.status not in _FEATURE_REFUSED and "jinja" not in error.detail:
                raise
            summary = f"The request is refused: {error}."
            return Result("warn" if checks_the_prompt else "skip", summary, {"refused": True}, _parser_advice(client))
        except (ContextFull, Inconclusive):
            raise
        except InputError as error:
            if client.remote or not checks_the_prompt:
                raise Inconclusive(f"It cannot be asked: {error}.") from None
            return Result("fail", f"With tools, {error}.", {"key": "tokenizer.chat_template"}, _template_advice(client))

    return run


@_refusable
def offered(client: Client) -> Result:
    """Tests that a tool's description reaches the prompt.

    If it does not, the check fails when the template has code for tools. It warns when the template is hidden, or has
    no tools although the model seems to have learnt them.
    """
    template = client.abilities
    if _reaches_prompt(client, "walrus", _greeting_with_tool):
        return Result("pass", "The tools reach the model.")
    if not template:
        summary = "The server takes tools without an error, and the prompt does not show them."
        return Result("warn", summary, advice=_parser_advice(client))
    if template.shows_tools:
        return Result(
            "fail", "The server's template shows tools, and its prompt does not.", advice=_parser_advice(client)
        )
    if template.reads_tools:
        sign = template.sign_of_tools or "it reads them"
        return Result("fail", f"The template does not show the tools, though {sign}.", advice=_template_advice(client))
    if template.sign_of_tools or template.shows_calls:
        sign = template.sign_of_tools or "it shows calls"
        return Result("warn", f"The template does not show the tools, though {sign}.", advice=_template_advice(client))
    return Result("skip", "The template takes no tools.")


def _require_tools(client: Client) -> None:
    """Raise Inconclusive unless the tools reach the model."""
    result = client.shared(offered)
    if result.status == "skip":
        raise Inconclusive(result.summary)
    if result.status != "pass":
        raise Inconclusive("The tools do not reach the model.")


@_refusable
def history(client: Client) -> Result:
    """Tests that an earlier call and its result reach the prompt.

    Fails if the result does not, or if the call does not although the template reads calls. Warns if the template has
    no place for calls.
    """
    _require_tools(client)
    template = client.abilities
    call_shown = _reaches_prompt(client, _RARE_CITY, lambda word: _answered_call(city=word))
    result_shown = _reaches_prompt(client, "Drizzle", lambda word: _answered_call(weather=word))
    if template and not client.remote:  # Tokenglass writes in as text what the template leaves out
        call_shown = call_shown and template.shows_calls
        result_shown = result_shown and template.shows_results

    evidence = {"calls": call_shown, "results": result_shown}
    if not result_shown:
        return Result("fail", "The template drops a tool's result.", evidence, _template_advice(client))
    if call_shown:
        return Result("pass", "An earlier call and its result reach the model.", evidence)
    if template and template.reads_calls:
        summary = "Earlier calls do not reach the model, though the template reads them."
        return Result("fail", summary, evidence, _template_advice(client))
    advice = f"Through a server, the model sees a result and not the call that it answers. {_template_advice(client)}"
    return Result("warn", "The template has no place for earlier calls.", evidence, advice)


@_refusable
def encoding(client: Client) -> Result:
    """Fails if the prompt has an earlier call's arguments encoded twice, and warns if they are spelt as in Python."""
    _require_tools(client)
    messages, values = _answered_call(city=_RARE_CITY)
    prompt = client.rendered(messages, **values)
    if prompt is None:
        raise Inconclusive("The server does not show its prompt.")
    if _RARE_CITY not in prompt:
        raise Inconclusive("Earlier calls are not shown.")

    offset = prompt.index(_RARE_CITY)
    excerpt = prompt[max(0, offset - 80) : offset + 40]
    evidence = {"prompt": excerpt}
    if rf"\"{_RARE_CITY}\"" in excerpt:
        advice = "The model will copy that. The template must take arguments as an object, and encode them once."
        return Result("fail", "The arguments of an earlier call are encoded twice in the prompt.", evidence, advice)
    if "{'city':" in excerpt:
        summary = "Earlier arguments are shown as Python writes them, not as JSON."
        return Result("warn", summary, evidence, _template_advice(client))
    return Result("pass", "The arguments of an earlier call are encoded once.", evidence)


def how_call_was_lost(client: Client, response: Answer) -> str | None:
    """What shows that the model made a call which a server did not pass on as one. None if nothing does."""
    if not client.remote:
        return None
    reply = response.reply
    if reply.calls:
        encoded_twice = any(is_encoded_twice(call, response.request.settings) for call in reply.calls)
        return "its arguments are encoded twice" if encoded_twice else None
    if "tool_call_leak" in response.structural_findings:
        return "it came back as text" if _should_have_been_parsed(client, response) else None
    if reply.done and reply.done.reported == "tool_calls":
        return "the finish_reason is tool_calls, and no call came"
    if response.ended and not response.content:
        return _how_empty_reply_was_lost(client, response)
    return None


def _should_have_been_parsed(client: Client, response: Answer) -> bool:
    """Whether a reply's text has a valid call in the template's format or, if that is hidden, in any markers."""
    settings = response.request.settings
    if structured.offered(settings) and not _holds_valid_call(response.reply.text, settings):
        return False
    if not client.server_template:
        return bool(MARKED_CALL.search(response.content))
    with Engine() as engine:
        return engine.call(abilities.holds_call, client.server_template, settings, response.reply.text)


def _holds_valid_call(text: str, settings: Settings) -> bool:
    """Whether a text has a call that a parser could take: it names a tool that was offered, and its JSON is valid.

    A weak model may make up a name, or copy the placeholders of the example in its prompt.
    """
    tools = structured.functions(settings)
    leak = call_leak(text, tools)
    if not leak:
        return False
    first_brace = text.find("{", leak.start)
    is_json = first_brace >= 0 and _OPENS_JSON.match(text, first_brace)
    if not is_json:  # the name may stand before the first marker that is left
        return any(name in text for name in tools)
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(text, first_brace)
    except (ValueError, RecursionError):
        return False
    return any(name in text[leak.start : end] for name in tools)


def _how_empty_reply_was_lost(client: Client, response: Answer) -> str | None:
    """What shows that the model wrote something in a reply that ended with no content, and not just a bad call."""
    settings = response.request.settings
    written = _written_without_parser(client, response) or ""
    if _holds_valid_call(written, settings):
        return "the reply is empty, and the same prompt gives a call as a plain completion"

    wrote_bad_call = call_leak(written, structured.functions(settings)) is not None
    if structured.offered(settings) and (wrote_bad_call or client.endpoint.server.drops_bad_calls):
        return None
    tokens = response.reply.completion_tokens or 0
    if response.is_blank and tokens >= _LEAST_LOST_TOKENS:
        return f"the server counts {tokens} tokens, and sent nothing"
    return None


def _written_without_parser(client: Client, response: Answer) -> str | None:
    """What the model writes after a server's own prompt, sent as a plain completion. None if that cannot be had."""
    raw = response.request.settings.changed(structured.NONE, raw=True, system=None, reasoning_budget=-1)
    try:
        prompt = client.endpoint.rendered(response.request)
        if not prompt:
            return None
        return client.ask_exactly(prompt, raw).reply.text
    except (Refused, Inconclusive):
        return None


@_refusable
def call(client: Client) -> Result:
    """Asks a question that needs the tool.

    Fails if the model makes a call that is lost, or that comes with the wrong finish reason. Warns if the model makes
    no call, or a wrong one.
    """
    _require_tools(client)
    response = client.shared(_ask_for_call)
    evidence = response.evidence()
    loss = how_call_was_lost(client, response)
    if loss:
        summary = f"The model made a call, and it was lost: {loss}."
        return Result("fail", summary, evidence, _parser_advice(client), commands(response))
    finish_reason = response.finish_reason
    if response.reply.calls and response.ended and finish_reason != "tool_calls":
        summary = f"A call comes with the finish_reason {finish_reason!r}, not 'tool_calls'."
        return Result("fail", summary, evidence, "Agents read that to know that a tool must run.", commands(response))

    if "bad_tool_call" in response.structural_findings:
        summary = f"The model is weak at calls. {response.structural_findings['bad_tool_call'].message}"
    elif "tool_call_leak" in response.structural_findings:
        summary = "The model is weak at calls. It wrote a call as text, in no format that the parser is known to take."
    elif not response.reply.calls and not response.content and response.ended and client.remote:
        summary = "The reply is empty, and nothing shows that the model wrote a valid call: it may be too weak."
        evidence["without_parser"] = _written_without_parser(client, response)
    elif not response.reply.calls:
        summary = "The model made no call, so none was lost: it may be too weak for tools."
    else:
        return Result("pass", "A call comes back as a call, with the finish_reason tool_calls.", evidence)
    return Result("warn", summary, evidence, _weak_model_advice(client))


@_refusable
def stream(client: Client) -> Result:
    """Fails if a call differs between a streamed and an unstreamed reply, and does so again when both are repeated."""
    _require_tools(client)
    streamed = client.shared(_ask_for_call)
    whole = _ask_for_call(client, stream=False)
    evidence = {"streamed": streamed.evidence(), "whole": whole.evidence()}
    if not streamed.reply.calls and not whole.reply.calls:
        raise Inconclusive("Neither reply holds a call.")
    if _same_calls(streamed, whole):
        return Result("pass", "A call is the same streamed and whole.", evidence)

    streamed_again = _ask_for_call(client, stream=True)
    whole_again = _ask_for_call(client, stream=False)
    if streamed_again.evidence() != evidence["streamed"] or whole_again.evidence() != evidence["whole"]:
        raise Inconclusive("Replies to one request vary, so the two ways cannot be compared.")
    summary = "A call differs between a streamed and a whole reply, each time."
    return Result("fail", summary, evidence, _parser_advice(client), commands(streamed, whole))


def _same_calls(first: Answer, second: Answer) -> bool:
    """Whether two replies have the same calls, findings and finish reason. Ids and the JSON's spacing do not count."""
    first_calls = [(call.name, call.values) for call in first.reply.calls]
    second_calls = [(call.name, call.values) for call in second.reply.calls]
    return (
        first_calls == second_calls
        and first.structural_findings.keys() == second.structural_findings.keys()
        and first.finish_reason == second.finish_reason
    )


@_refusable
def required(client: Client) -> Result:
    """Requires a call where the prompt needs none. Fails if a server's reply ends without a valid one.

    It only warns of a server that is known to have no such field.
    """
    _require_tools(client)
    if not _takes_tool_choice(client):
        summary = f"{client.endpoint.server.name} takes no tool_choice, so a call cannot be required."
        return Result("warn", summary, advice="A client must be ready for a reply that has no call.")
    response = _ask(client, "Say hello.", tool_choice="required", tools=_weather_tool())
    if response.reply.calls and not response.structural_findings:
        return Result("pass", "A required call is made, unasked.", response.evidence())
    if not response.ended:
        raise Inconclusive("The reply reached the token limit before a call.")
    return _unenforced(client, "With tool_choice required, no valid call came.", response)


def json_came_as_reasoning(response: Answer) -> bool:
    """Whether the answer is empty, and the JSON that a schema asked for came as the reasoning."""
    json_schema = response.request.settings.json_schema
    if not json_schema or response.content:
        return False
    reasoning = split(response.reply.parts).reasoning
    schemas = SchemaChecker()
    misfit = schemas.misfit(reasoning, json.loads(json_schema))
    return not misfit and not schemas.unchecked


@_refusable
def schema(client: Client) -> Result:
    """Asks for prose under a JSON schema. Fails if a server does not enforce it, or sends the JSON as reasoning."""
    _ = client.abilities  # reading this skips the check for a model that has no template
    response = _ask(client, "Write a line about the sea.", json_schema=json.dumps(_SCHEMA))
    is_not_an_object = bool(response.content) and not response.content.startswith("{")
    if "schema_violation" in response.structural_findings or is_not_an_object:
        return _unenforced(client, "A JSON schema is not enforced.", response)
    if client.remote and response.ended and json_came_as_reasoning(response):
        summary = "The schema's JSON arrives as reasoning, and the content is empty."
        return Result("fail", summary, response.evidence(), _parser_advice(client), commands(response))
    if not response.ended or response.structural_findings:
        raise Inconclusive("The reply did not come to a whole answer.")
    return Result("pass", "A JSON schema is enforced.", response.evidence())


FUNCTIONS = group("tools", offered, history, encoding, call, stream, required, schema)
