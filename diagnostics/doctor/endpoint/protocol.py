"""The `protocol` group: each API that the server offers, whole and streamed, against that API's rules.

A fault in the API that Tokenglass itself chats in is a failure. In any other it is a warning, since it harms only the
clients of that API.
"""

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Literal

from tokenglass.diagnostics.detectors.findings import OF_THE_EXCHANGE, Finding
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import EngineError, InternalError
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote.apis.anthropic_messages import ANTHROPIC_MESSAGES
from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.apis.ollama_chat import OLLAMA_CHAT
from tokenglass.engine.remote.apis.openai_chat import OPENAI_CHAT
from tokenglass.engine.remote.apis.openai_completions import OPENAI_COMPLETIONS
from tokenglass.engine.remote.apis.openai_embeddings import OPENAI_EMBEDDINGS
from tokenglass.engine.remote.apis.openai_responses import OPENAI_RESPONSES
from tokenglass.engine.remote.samplers import with_field
from tokenglass.engine.remote.servers.ollama import OLLAMA

_REPLY_TOKENS = 12
_CALL_TOKENS = 96
_CUT_TOKENS = 4
_TWO_CITIES = "What is the weather in Paris, and what is it in Oslo? Call the tool once for each."
_WEATHER_TOOL = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
UNLIKE_TEXTS = ["The boiler needs a service.", "Invoices are due on Friday morning"]
_OF_THE_FORM = ("protocol_violation", "bad_vector")

CUT_CALLED_WHOLE = "A reply that its token limit cuts is reported as whole"


def calls_a_cut_reply_whole(send_with_limit: Callable[[int], Recording]) -> bool | None:
    """Cut a greedy reply early, and see that with more room it goes on. None if that shows nothing."""
    cut = send_with_limit(_CUT_TOKENS)
    if cut.done and cut.done.reported == "length":
        return False
    if cut.done is None or not cut.done.reported or not cut.tokens:
        return None
    start = "".join(token.text for token in cut.tokens).strip()
    longer = "".join(token.text for token in send_with_limit(_REPLY_TOKENS).tokens).strip()
    return True if longer.startswith(start) and longer != start else None


class _Probe:
    """Sends the doctor's questions in one API, and keeps each reply with the command for its request."""

    def __init__(self, client: Client, api: Api, path: str) -> None:
        self.replies: list[tuple[Recording, str]] = []
        self._client = client
        self._api = api
        self._path = path

    def ask(self, text: str, limit: int, *, stream: bool, tool: Record | None = None, **fields: object) -> Recording:
        api = self._api
        body = api.question(self._client.loaded.name, text, tool) | {"stream": stream, **fields}
        if stream:
            body = api.asking_for_usage(body)
        body = with_field(api, body, api.limit_key, limit)
        return self.send(with_field(api, body, "temperature", 0))

    def send(self, body: Record) -> Recording:
        """Raises Inconclusive unless the server answers in this API."""
        try:
            reply = self._client.send(Exchange(self._path, body, self._api.is_streamed(body)))
        except InternalError:
            raise
        except EngineError as error:
            raise Inconclusive(f"The server does not answer this in {self._api.name}: {error}.") from None
        self.replies.append((reply, self._client.sent[-1]))
        return reply

    def result(self, status: Literal["fail", "warn"], kinds: Container[str], passed: str) -> Result:
        """The result from the findings of these kinds, each field once."""
        findings: dict[str | None, Finding] = {}
        commands = []
        for reply, command in self.replies:
            for finding in reply.findings:
                if finding.kind in kinds and finding.field not in findings:
                    findings[finding.field] = finding
                    commands.append(command)
        if findings:
            first, *others = findings.values()
            also = f"Also wrong: {', '.join(str(other.field) for other in others)}. " if others else ""
            evidence = {"findings": [vars(finding) for finding in findings.values()]}
            return Result(status, first.message, evidence, also + first.cause, "\n".join(dict.fromkeys(commands)))
        tolerated = list(dict.fromkeys(sentence for reply, _ in self.replies for sentence in reply.tolerated))
        if tolerated:
            return Result("warn", tolerated[0], {"tolerated": tolerated}, "A strict client may fail on it.")
        return Result("pass", passed)


def chat(client: Client) -> Result:
    """Fails if a whole or a streamed chat completion breaks the API's rules."""
    probe = _Probe(client, OPENAI_CHAT, f"{client.base_path}/chat/completions")
    for stream in (False, True):
        probe.ask(prompts.SEA, _REPLY_TOKENS, stream=stream)
    return probe.result("fail", _OF_THE_FORM, "Chat completions keep to their API, whole and streamed.")


def tool_calls(client: Client) -> Result:
    """Requires calls for two cities. Fails if their indexes, ids or finish reason break the API's rules."""
    probe = _Probe(client, OPENAI_CHAT, f"{client.base_path}/chat/completions")
    for stream in (True, False):
        reply = probe.ask(_TWO_CITIES, _CALL_TOKENS, stream=stream, tool=_WEATHER_TOOL, tool_choice="required")
        if not reply.calls and len(probe.replies) == 1:
            raise Inconclusive("The model made no call.")
    most = max(len(reply.calls) for reply, _ in probe.replies)
    seen = "Several calls in a reply keep" if most > 1 else "One call, which is all that the model made, keeps"
    return probe.result("fail", _OF_THE_FORM, f"{seen} to the API, whole and streamed.")


def _other_api(client: Client, api: Api, path: str, status: Literal["fail", "warn"] = "warn") -> Result:
    """Such an API has no other check, so its token limit and its finish reason are tested here too."""
    probe = _Probe(client, api, path)
    if probe.ask(prompts.SEA, _REPLY_TOKENS, stream=False).error:
        raise Inconclusive(f"The server does not answer in {api.name}.")
    probe.ask(prompts.SEA, _REPLY_TOKENS, stream=True)
    if api is not OPENAI_COMPLETIONS and not client.quick:
        with suppress(Inconclusive):  # the model may take no tools
            probe.ask(_TWO_CITIES, _CALL_TOKENS, stream=True, tool=_WEATHER_TOOL)
    result = probe.result(status, OF_THE_EXCHANGE, f"Replies in {api.name} keep to its rules, whole and streamed.")
    if result.status == "pass" and calls_a_cut_reply_whole(lambda limit: probe.ask(prompts.SEA, limit, stream=False)):
        return Result("warn", f"{CUT_CALLED_WHOLE}.", advice="A client of this API cannot tell that it is incomplete.")
    return result


def completions(client: Client) -> Result:
    """Warns if a completion breaks the API's rules."""
    return _other_api(client, OPENAI_COMPLETIONS, f"{client.base_path}/completions")


def responses(client: Client) -> Result:
    """Warns if a reply in the Responses API breaks its rules."""
    return _other_api(client, OPENAI_RESPONSES, f"{client.base_path}/responses")


def messages(client: Client) -> Result:
    """Warns if a reply in Anthropic's API breaks its rules."""
    return _other_api(client, ANTHROPIC_MESSAGES, f"{client.base_path.removesuffix('/v1')}/v1/messages")


def native(client: Client) -> Result:
    """Fails if a reply in Ollama's own API breaks its rules."""
    if client.endpoint.server is not OLLAMA:
        raise Inconclusive("The server is not Ollama.")
    return _other_api(client, OLLAMA_CHAT, "/api/chat", "fail")


def embeddings(client: Client) -> Result:
    """Fails if the vectors of two unlike texts are zero or the same, or if their response breaks the API's rules."""
    probe = _Probe(client, OPENAI_EMBEDDINGS, f"{client.base_path}/embeddings")
    reply = probe.send(OPENAI_EMBEDDINGS.body(client.loaded.name, UNLIKE_TEXTS))
    if not reply.vectors:
        raise Inconclusive("The server gives no embeddings.")
    return probe.result("fail", _OF_THE_FORM, "Embeddings keep to their API, and unlike texts get unlike vectors.")
