"""The `reasoning` group, for a local model or a server: reasoning stays out of the answer, and can be turned off."""

from enum import Enum, auto

from tokenglass.diagnostics.doctor.chat.asker import Asker, Heard
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import ContextFull, InputError, Message
from tokenglass.engine.text.parser import Reasoning, split

_QUESTION = "What is 7 + 5? Give only the number."
_REPLY_TOKENS = 48
_TURN_ON_THE_PARSER = (
    "Turn on the server's reasoning parser: for llama-server, --jinja and --reasoning-format deepseek."
)


class _Place(Enum):
    """Where a reply has its reasoning."""

    NOWHERE = auto()
    APART = auto()
    IN_CONTENT = auto()


def _ask(asker: Asker, *, thinking: str = "on", stream: bool = True) -> Heard:
    """The reply to an easy question. Raises Inconclusive if the template has no reasoning, or does not render."""
    if asker.abilities and not asker.abilities.has_reasoning:
        raise Inconclusive("The template has no reasoning.")
    try:
        return asker.ask(_QUESTION, stream=stream, thinking=thinking, max_tokens=_REPLY_TOKENS)
    except (ContextFull, Inconclusive):
        raise
    except InputError as error:  # template.renders reports it
        raise Inconclusive(f"It cannot be asked: {error}.") from None


def _reasoning_parts(response: Heard) -> list[Reasoning]:
    return [part for part in response.reply.parts if isinstance(part, Reasoning)]


def _place_of_reasoning(asker: Asker, response: Heard) -> _Place:
    parts = _reasoning_parts(response)
    # A server that sets reasoning apart takes its markers off. Where they remain, it was Tokenglass that parsed it.
    left_unparsed = asker.remote and any(part.markers for part in parts)
    if left_unparsed or "reasoning_leak" in response.findings:
        return _Place.IN_CONTENT
    return _Place.APART if parts else _Place.NOWHERE


def apart(asker: Asker) -> Result:
    """Fails if a server sends reasoning in the content. Warns if the model reasons on after its closing marker."""
    response = _ask(asker)
    place = _place_of_reasoning(asker, response)
    if place is _Place.NOWHERE:
        raise Inconclusive("The reply shows no reasoning.")
    if place is _Place.APART:
        return Result("pass", "The reasoning stays out of the answer.", response.evidence())
    server_set_some_apart = any(not part.markers for part in _reasoning_parts(response))
    if asker.remote and not server_set_some_apart:
        return Result("fail", "The reasoning arrives in the content.", response.evidence(), _TURN_ON_THE_PARSER)
    advice = "It was cut short for this check, and some models then go on. Otherwise suspect the template's markers."
    return Result("warn", "The model goes on reasoning after the closing marker.", response.evidence(), advice)


def switch(asker: Asker) -> Result:
    """Turns reasoning off. Fails if that leaves the prompt as it was, and warns if the model reasons all the same."""
    place = _place_of_reasoning(asker, _ask(asker))
    lacks_a_switch = asker.abilities is not None and not asker.abilities.has_reasoning_switch
    if place is _Place.NOWHERE or lacks_a_switch:
        raise Inconclusive("There is no reasoning to turn off, or the template has no switch.")

    messages = [Message("user", _QUESTION)]
    prompt_when_on = asker.prompt(messages, thinking="on")
    prompt_when_off = asker.prompt(messages, thinking="off")
    if prompt_when_on is not None and prompt_when_on == prompt_when_off:
        evidence = {"prompt": prompt_when_on[-400:]}
        advice = "The server must pass chat_template_kwargs to the template; llama-server needs --jinja."
        return Result("fail", "Turning reasoning off does not change the prompt.", evidence, advice)

    response = _ask(asker, thinking="off")
    if split(response.reply.parts).reasoning or "reasoning_leak" in response.findings:
        return Result("warn", "The model reasons when told not to.", response.evidence(), "Try --reasoning-budget 0.")
    return Result("pass", "Reasoning can be turned off.", response.evidence())


def stream(asker: Asker) -> Result:
    """Fails if a server sets the reasoning apart only when it streams, or only when it does not."""
    streamed = _ask(asker)
    streamed_place = _place_of_reasoning(asker, streamed)
    if streamed_place is _Place.NOWHERE and not asker.abilities:
        raise Inconclusive("The reply shows no reasoning.")
    whole = _ask(asker, stream=False)
    whole_place = _place_of_reasoning(asker, whole)
    if _Place.NOWHERE in (streamed_place, whole_place):
        raise Inconclusive("A reply shows no reasoning.")

    evidence = {"streamed": streamed.evidence(), "whole": whole.evidence()}
    if streamed_place is whole_place:
        return Result("pass", "The reasoning is in the same place streamed and whole.", evidence)
    mode = "streamed" if streamed_place is _Place.IN_CONTENT else "whole"
    return Result("fail", f"Only the {mode} reply has its reasoning in the content.", evidence, _TURN_ON_THE_PARSER)


CHECKS = group("reasoning", apart, switch, stream)
