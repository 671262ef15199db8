"""A message, a tool's result or the tools never reach the model.

A server need not show its prompt, but it counts it. If words that are added to a text add no tokens, that text is lost.
"""

import re
from typing import NamedTuple

from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.causes.probe import probe
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.trials import UNCHANGED
from tokenglass.engine import structured
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.text.parser import split

_KEPT_CHARACTERS = 40  # of each text, so that a long conversation is quick to read again and again
_READ_CHARACTERS = 200
_WORD = re.compile(r"\w+")
_ADDED_WORDS = " zebra" * 12
_LEAST_ADDED_TOKENS = 8
_MOST_ADDED_TOKENS = len(_ADDED_WORDS)
_TRIED_AT_EACH_END = 3  # of the texts in each role
_NAMES = {"system": "system message", "user": "user message", "assistant": "earlier reply", "tool": "tool result"}


class _Variant(NamedTuple):
    """The shortened request with one part changed, which must change the count of its prompt."""

    name: str  # of the part, such as "system message 2 of 2"
    body: Record


@probe
def test(server: ServerReply, inquiry: Inquiry) -> Ruling | None:
    """A lost text explains a reply that reads well, or an agent's loop. The template's own losses are found earlier."""
    if "template" in inquiry.blamed:
        return None
    if inquiry.symptom and "call_loop" not in inquiry.symptom.kinds:
        return None
    body = _short_request(server)
    variants = _variants(server, body)
    if len(variants) < 2:  # one part can be set against no other
        return None

    server.log.doing("Checking that each message reaches the model")
    base = _prompt_tokens(server, body)
    context = server.endpoint.load(settings=server.settings).context
    if base is None or base != _prompt_tokens(server, body):
        return NotTested("The server gives no steady count of its prompt, by which a lost message would show.")
    if context and base + _MOST_ADDED_TOKENS >= context:
        return NotTested("Even a shortened conversation fills the context.")
    counts = [(variant, _prompt_tokens(server, variant.body)) for variant in variants]
    lost = [variant for variant, count in counts if count == base]
    reached = [variant for variant, count in counts if count and abs(count - base) >= _LEAST_ADDED_TOKENS]
    if lost and reached:
        return _blamed(inquiry, server, body, lost, reached[-1])
    if len(reached) < len(variants):
        return NotTested("The server's count of its prompt does not show which messages it has read.")
    return RuledOut(f"A change to a part of the request changes the server's count, for each of {len(variants)} tried.")


def _short_request(server: ServerReply) -> Record:
    """The request with every turn in its place, but with only the start of each text, and for one token."""
    runner = server.runner
    body = runner.uncached(runner.counted(runner.limited(runner.body, 1)))
    return bodies.with_texts_at(body, {place: _start_of(text) for place, text in bodies.texts_in(body)})


def _start_of(text: str) -> str:
    """Without markup, since a tag that is cut open can make a template drop the rest."""
    return " ".join(_WORD.findall(text[:_READ_CHARACTERS]))[:_KEPT_CHARACTERS].strip() or "Hello"


def _with_added_words(body: Record, place: bodies.Place) -> Record:
    return bodies.replaced(body, place, dict(bodies.texts_in(body))[place] + _ADDED_WORDS)


def _variants(server: ServerReply, body: Record) -> list[_Variant]:
    """One for the tools, unless the prompt shows those; and one for the first and the last few texts in each role."""
    variants = []
    if structured.offered(server.recording.request.settings) and server.prompt(UNCHANGED) is None:
        variants.append(_Variant("the tools", {key: value for key, value in body.items() if "tool" not in key}))
    for role, places in _places_by_role(server, body).items():
        for index, place in enumerate(places):
            if index < _TRIED_AT_EACH_END or index >= len(places) - _TRIED_AT_EACH_END:
                name = f"{_NAMES[role]} {index + 1} of {len(places)}" if len(places) > 1 else f"the {_NAMES[role]}"
                variants.append(_Variant(name, _with_added_words(body, place)))
    return variants


def _places_by_role(server: ServerReply, body: Record) -> dict[str, list[bodies.Place]]:
    """Where each role's texts are. A template may rightly drop reasoning, and what is said beside a call."""
    tracers = {place: f"zz{number}zz" for number, (place, _) in enumerate(server.runner.conversation(body))}
    messages = bodies.messages_in(server.runner.api, bodies.with_texts_at(body, tracers))
    has_calls = any(message.calls for message in messages)
    places = {}
    for role in _NAMES:
        if role != "assistant" or not has_calls:
            said = " ".join(split(message.parts).answer for message in messages if message.role == role)
            places[role] = [place for place, tracer in tracers.items() if tracer in said]
    return places


def _prompt_tokens(server: ServerReply, body: Record) -> int | None:
    return server.runner.send(body).prompt_tokens


def _blamed(inquiry: Inquiry, server: ServerReply, body: Record, lost: list[_Variant], reached: _Variant) -> Blamed:
    names = " and ".join(variant.name for variant in lost)
    summary = (
        f"The model never sees {names}. A change there leaves the server's count of its prompt as it is, "
        f"where one to {reached.name} does not."
    )
    prompt, changed_prompt = (server.endpoint.rendered(server.runner.request(form)) for form in (body, lost[0].body))
    if prompt is not None and prompt == changed_prompt:
        advice = "The chat template has no place for it. Use one that has, or move the text to the user's message."
        return Blamed(server.template.owner, summary, advice, culprit="template", tried=not inquiry.symptom)
    advice = "Check the server's chat template, and any gateway before it. Or move the text to the user's message."
    return Blamed("server", summary, advice, tried=not inquiry.symptom)


CAUSE = Cause("delivery", "the delivery of each message", test)
