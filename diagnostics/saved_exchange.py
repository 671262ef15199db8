"""A server's saved response and the request that it answers, for `scan`.

The reply is taken out of the response before it is judged: as raw text it would pass for a quotation.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker, merge_findings, structural_findings
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Reply, Request
from tokenglass.engine.events import ENDED, Event, Exchange, Loaded, Prompt, Received
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.apis import APIS
from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.saved import ResponseFormat, reported_error, response_format, with_reply_exposed
from tokenglass.engine.remote.secret import Secret
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import DEEPEST, is_too_deep
from tokenglass.engine.text.parser import Part, Reasoning, Text, spell
from tokenglass.engine.text.requests import read_json

if TYPE_CHECKING:
    from tokenglass.engine.remote.assembler import Assembler

_STRUCTURE_FIELDS = ("tools", "response_format", "format")  # one of them is enough to make a request worth reading


@dataclass
class SavedResponse:
    """A response that has been read."""

    data: bytes  # as the reader took it
    format: ResponseFormat
    events: list[Event]
    assembler: "Assembler"  # for what the events leave out
    reply: Reply
    reasoning: str  # what the server set apart as that
    content: str  # what a client shows
    error: str | None  # why the reply broke off, or what the server reported beside it

    @property
    def notes(self) -> list[str]:
        """What to tell of the response besides its findings."""
        if not self.format.is_certain:
            return []
        if self.format.is_lone_chunk:
            return ["this is one chunk of a stream and no whole reply, so only its text is judged"]
        return [self.error] if self.error else self.reply.notices


def read_response(text: str) -> SavedResponse | None:
    """The response that a text holds, whole or streamed and in any API. None if it holds no reply of a server's."""
    data = text.encode()
    saved_as = response_format(data)
    if saved_as is None:
        return None
    if saved_as.api.embeds and not saved_as.is_certain:  # taken for vectors, none of its text would be scanned
        return None
    error = None
    if not saved_as.streamed:
        error = reported_error(data)
        data = with_reply_exposed(data)
    response = _read(data, saved_as, error, body=None)
    return response if response.assembler.has_choice else None


def _read(data: bytes, saved_as: ResponseFormat, error: str | None, body: Record | None) -> SavedResponse:
    """Read a response. `body` is that of its request, if that is known."""
    # These import pydantic, which is slow, and which plain text does not need.
    from tokenglass.engine.remote.assembler import reasoning_and_content
    from tokenglass.engine.remote.reader import RawResponse, ReplyReader

    reader = ReplyReader(saved_as.api, Secret(key=""), body, streamed=saved_as.streamed, from_file=True)
    events = [Loaded("", "", remote=True), Prompt(1, None), *reader.events(RawResponse([(data, 0.0)], status=200))]
    if not saved_as.is_certain or saved_as.is_lone_chunk or error:  # only a whole response has a form to judge
        events = [event for event in events if not isinstance(event, Received)]
    reply = Reply()
    for event in events:
        reply.add(event)
    reasoning, content = reasoning_and_content(reply.tokens, reply.done)
    error = (error or reply.error) if saved_as.is_certain else None
    return SavedResponse(data, saved_as, events, reader.assembler, reply, reasoning, content, error)


def in_answer_to(response: SavedResponse, request: Request | None) -> SavedResponse:
    """The response, read again with the request that it answers."""
    if request is None or request.verbatim is None:
        return response
    return _read(response.data, response.format, response.error, request.verbatim.body)


def scan_response(
    response: SavedResponse, request: Request | None, schemas: SchemaChecker | None = None
) -> list[Finding]:
    """The findings in a response. Their spans count characters of its content.

    They come from a Recording, as the tap's do. Only the structure is judged by other rules.
    """
    recording = Recording(request=request or Request([], Settings()), checks_structure=False)
    recording.add_all(response.events)
    response.reply.notices += recording.tolerated
    content_start = len(recording.text) - len(response.content)
    findings = [_placed_in_content(finding, content_start) for finding in recording.findings]
    if response.format.api.embeds or response.format.is_lone_chunk:
        return findings
    return merge_findings(findings, _structure_as_shown(response, request, schemas))


def _placed_in_content(finding: Finding, content_start: int) -> Finding:
    """A finding with its span counted from the start of the content, which follows any reasoning."""
    if 0 < finding.end <= content_start:
        return replace(finding, start=0, end=0, message=f"In the reasoning: {finding.message}")
    return replace(finding, start=max(0, finding.start - content_start), end=max(0, finding.end - content_start))


def _structure_as_shown(
    response: SavedResponse, request: Request | None, schemas: SchemaChecker | None
) -> list[Finding]:
    """The structural findings in a response.

    The content is not parsed, since a client shows it as it is. So reasoning there is a leak, even at the start.
    """
    assembler = response.assembler
    ended = _has_ended(response)
    reasoning: list[Part] = [Reasoning(response.reasoning)] if response.reasoning else []
    calls = [replace(part, closed=ended is not False) for part in response.reply.parts if isinstance(part, ToolCall)]
    structural = structural_findings(
        [*reasoning, Text(response.content), *calls],
        None if assembler.is_refusal else request,  # a model that declines owes no call and no JSON
        ended,
        opened=len(spell(reasoning)),
        reported=assembler.finish_reason,
        schemas=schemas,
    )
    if assembler.finish_reason == "length" and not response.content.strip() and not calls:
        structural.append(_cut_before_the_answer())
    return structural


def _has_ended(response: SavedResponse) -> bool | None:
    """Whether the model finished its reply. None if the response does not tell."""
    if response.reply.done and response.reply.done.maybe_cut:
        return False
    if response.format.streamed:
        return response.reply.finish_reason in ENDED
    reported = response.assembler.finish_reason
    if reported in (None, "loop"):  # the reader says `loop` only where the server said nothing
        return None
    return reported != "length"


def _cut_before_the_answer() -> Finding:
    return Finding(
        "empty_reply",
        start=0,
        end=0,
        message="The reply has no content.",
        cause="The token limit was reached before the answer began.",
        advice="Raise it, or bound the reasoning.",
    )


def read_request(path: Path, response: SavedResponse | None = None) -> Request:
    """What the detectors use of a saved request. Its `response`, if there is one, tells its API."""
    body = read_json(path, "the body of a request")
    known_fields = {*_STRUCTURE_FIELDS, *(api.turns_key for api in APIS)}
    if not isinstance(body, dict) or known_fields.isdisjoint(body):
        raise InputError(f"{path} must hold the body of a request: an object with messages, tools or a response_format")
    if is_too_deep(body):
        raise InputError(f"{path} nests more than {DEEPEST} levels deep")
    api = _api_of_request(body, response)
    values, unchecked = bodies.structure_settings(api, body)
    try:
        settings = Settings(**values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    stops = api.stop_strings(body)
    with suppress(InputError):
        settings = settings.changed(stop=stops, raw=api.settings(body).get("raw", False))
    exchange = Exchange("", body, streamed=api.is_streamed(body))
    return Request(bodies.messages_in(api, body), settings, verbatim=exchange, unchecked=unchecked)


def _api_of_request(body: Record, response: SavedResponse | None) -> Api:
    """The response's API, unless the request has its turns where only another API has them."""
    candidates = [response.format.api, *APIS] if response else APIS
    return next((api for api in candidates if api.turns_key in body), candidates[0])
