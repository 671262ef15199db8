"""The `reasoning` group, for a local model or a server."""

from tokenglass.diagnostics.doctor.chat.asker import Asker, Heard
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import ContextFull, InputError, Message
from tokenglass.engine.text.parser import Reasoning, split

_QUESTION = "What is 7 + 5? Give only the number."
_FORMAT = "Turn on the server's reasoning parser: for llama-server, --jinja and --reasoning-format deepseek."


def _ask(asker: Asker, thinking: str = "on", stream: bool = True) -> Heard:
    if asker.abilities and not asker.abilities.reasons:
        raise Inconclusive("The template has no reasoning.")
    try:
        return asker.ask(_QUESTION, stream, thinking=thinking, max_tokens=48)
    except (ContextFull, Inconclusive):
        raise
    except InputError as error:  # template.renders reports it
        raise Inconclusive(f"It cannot be asked: {error}.") from None


def _place(asker: Asker, heard: Heard) -> str | None:
    """Where the reasoning is, if there is any."""
    thoughts = [part for part in heard.reply.parts if isinstance(part, Reasoning)]
    if "reasoning_leak" in heard.findings or (asker.remote and any(part.markers for part in thoughts)):
        return "content"
    return "apart" if thoughts else None


def apart(asker: Asker) -> Result:
    heard = _ask(asker)
    if not (place := _place(asker, heard)):
        raise Inconclusive("The reply shows no reasoning.")
    if place == "apart":
        return Result("pass", "The reasoning stays out of the answer.", heard.evidence())
    if asker.remote and not any(isinstance(part, Reasoning) and not part.markers for part in heard.reply.parts):
        return Result("fail", "The reasoning arrives in the content.", heard.evidence(), _FORMAT)
    advice = "It was cut short for this check, and some models then go on. Otherwise suspect the template's markers."
    return Result("warn", "The model goes on reasoning after the closing marker.", heard.evidence(), advice)


def switch(asker: Asker) -> Result:
    if not _place(asker, _ask(asker)) or not (asker.abilities is None or asker.abilities.switches):
        raise Inconclusive("There is no reasoning to turn off, or the template has no switch.")
    prompts = [asker.prompt([Message("user", _QUESTION)], thinking=each) for each in ("on", "off")]
    if prompts[0] is not None and prompts[0] == prompts[1]:
        advice = "The server must pass chat_template_kwargs to the template; llama-server needs --jinja."
        return Result(
            "fail", "Turning reasoning off does not change the prompt.", {"prompt": prompts[0][-400:]}, advice
        )
    if split((heard := _ask(asker, "off")).reply.parts).reasoning or "reasoning_leak" in heard.findings:
        return Result("warn", "The model reasons when told not to.", heard.evidence(), "Try --reasoning-budget 0.")
    return Result("pass", "Reasoning can be turned off.", heard.evidence())


def stream(asker: Asker) -> Result:
    replies = {"streamed": _ask(asker)}
    if not _place(asker, replies["streamed"]) and not asker.abilities:
        raise Inconclusive("The reply shows no reasoning.")
    replies["whole"] = _ask(asker, stream=False)
    places, evidence = [_place(asker, each) for each in replies.values()], {n: h.evidence() for n, h in replies.items()}
    if {*places} == {"apart", "content"}:
        wrong = [*replies][places.index("content")]
        return Result("fail", f"Only the {wrong} reply has its reasoning in the content.", evidence, _FORMAT)
    if None in places:
        raise Inconclusive("A reply shows no reasoning.")
    return Result("pass", "The reasoning is in the same place streamed and whole.", evidence)


CHECKS = group("reasoning", apart, switch, stream)
