"""The `reasoning` group, for a local model or a server: reasoning stays out of the answer, and can be turned off."""

from enum import Enum, auto

from tokenglass.diagnostics.doctor.answer import Answer, commands
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import ContextFull, InputError, Message
from tokenglass.engine.text.parser import Reasoning, split

_QUESTION = "What is 7 + 5? Give only the number."
_REPLY_TOKENS = 48
_REASONING_TOKENS = 16
_USE_A_SWITCH = "Use a template whose switch works, with --chat-template-file."


class _Place(Enum):
    """Where a reply has its reasoning."""

    NOWHERE = auto()
    APART = auto()
    IN_CONTENT = auto()


def _ask(client: Client, *, thinking: str = "on", stream: bool = True) -> Answer:
    """The reply to an easy question. Raises Inconclusive if the template has no reasoning, or does not render."""
    if client.abilities and not client.abilities.has_reasoning:
        raise Inconclusive("The template has no reasoning.")
    try:
        return client.ask(
            _QUESTION, stream=stream, thinking=thinking, max_tokens=_REPLY_TOKENS, reasoning_budget=_REASONING_TOKENS
        )
    except (ContextFull, Inconclusive):
        raise
    except InputError as error:  # template.renders reports it
        raise Inconclusive(f"It cannot be asked: {error}.") from None


def _reasoning_parts(response: Answer) -> list[Reasoning]:
    return [part for part in response.reply.parts if isinstance(part, Reasoning)]


def _place_of_reasoning(client: Client, response: Answer) -> _Place:
    parts = _reasoning_parts(response)
    # A server that sets reasoning apart takes its markers off. Where they remain, it was Tokenglass that parsed it.
    left_unparsed = client.remote and any(part.markers for part in parts)
    if left_unparsed or "reasoning_leak" in response.structural_findings:
        return _Place.IN_CONTENT
    return _Place.APART if parts else _Place.NOWHERE


def apart(client: Client) -> Result:
    """Fails if a server sends reasoning in the content. Warns if the model reasons on after its closing marker."""
    response = client.shared(_ask)
    place = _place_of_reasoning(client, response)
    if place is _Place.NOWHERE:
        raise Inconclusive("The reply shows no reasoning.")
    if place is _Place.APART:
        return Result("pass", "The reasoning stays out of the answer.", response.evidence())
    server_set_some_apart = any(not part.markers for part in _reasoning_parts(response))
    if client.remote and not server_set_some_apart:
        advice = client.endpoint.server.reasoning_parser_advice
        return Result("fail", "The reasoning arrives in the content.", response.evidence(), advice, commands(response))
    advice = "It was cut short for this check, and some models then go on. Otherwise suspect the template's markers."
    return Result("warn", "The model goes on reasoning after the closing marker.", response.evidence(), advice)


def switch(client: Client) -> Result:
    """Turns reasoning off. Fails if that leaves the prompt as it was, and warns if the model reasons all the same."""
    place = _place_of_reasoning(client, client.shared(_ask))
    lacks_a_switch = client.abilities is not None and not client.abilities.has_reasoning_switch
    if place is _Place.NOWHERE or lacks_a_switch:
        raise Inconclusive("There is no reasoning to turn off, or the template has no switch.")

    messages = [Message("user", _QUESTION)]
    prompt_when_on = client.rendered(messages, thinking="on")
    prompt_when_off = client.rendered(messages, thinking="off")
    if prompt_when_on is not None and prompt_when_on == prompt_when_off:
        evidence = {"prompt": prompt_when_on[-400:]}
        advice = client.endpoint.server.reasoning_switch_advice if client.remote else _USE_A_SWITCH
        reproduce = "\n".join(client.sent[-2:])  # the two that rendered these prompts
        return Result("fail", "Turning reasoning off does not change the prompt.", evidence, advice, reproduce)

    response = _ask(client, thinking="off")
    if split(response.reply.parts).reasoning or "reasoning_leak" in response.structural_findings:
        takes_a_budget = not client.remote or "reasoning_budget" in client.endpoint.server.fields
        advice = "Try --reasoning-budget 0." if takes_a_budget else "Allow each reply enough tokens for its reasoning."
        return Result("warn", "The model reasons when told not to.", response.evidence(), advice)
    if response.is_blank:
        raise Inconclusive("With reasoning off, the reply is empty.")
    return Result("pass", "Reasoning can be turned off.", response.evidence())


def stream(client: Client) -> Result:
    """Fails if a server sets the reasoning apart only when it streams, or only when it does not."""
    streamed = client.shared(_ask)
    streamed_place = _place_of_reasoning(client, streamed)
    if streamed_place is _Place.NOWHERE and not client.abilities:
        raise Inconclusive("The reply shows no reasoning.")
    whole = _ask(client, stream=False)
    whole_place = _place_of_reasoning(client, whole)
    if _Place.NOWHERE in (streamed_place, whole_place):
        raise Inconclusive("A reply shows no reasoning.")

    evidence = {"streamed": streamed.evidence(), "whole": whole.evidence()}
    if streamed_place is whole_place:
        return Result("pass", "The reasoning is in the same place streamed and whole.", evidence)
    mode = "streamed" if streamed_place is _Place.IN_CONTENT else "whole"
    summary = f"Only the {mode} reply has its reasoning in the content."
    return Result("fail", summary, evidence, client.endpoint.server.reasoning_parser_advice, commands(streamed, whole))


FUNCTIONS = group("reasoning", apart, switch, stream)
