"""What a server shows of its projector: that it takes an image, and that its replies stay sound around one."""

from tokenglass.diagnostics.doctor.chat import vision
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.answers import Answer, quote
from tokenglass.diagnostics.doctor.endpoint.probe import Inconclusive, Probe, Result
from tokenglass.diagnostics.doctor.endpoint.state import compare
from tokenglass.engine.remote.errors import Refused, TooLong


def _ask(probe: Probe, colour: str) -> Answer:
    return probe.ask([vision.showing(vision.picture(colour))], max_tokens=12)


def _first(probe: Probe) -> tuple[Answer, Answer, Answer]:
    """The question alone and another text, before any image; then the question with an image."""
    return probe.ask(vision.QUESTION, max_tokens=12), probe.ask(prompts.CAPITAL), _ask(probe, "red")


def projector(probe: Probe) -> Result:
    if probe.loaded.sees is False:
        raise Inconclusive("The server says that its model takes no images.")
    try:
        alone, _, shown = probe.shared(_first)
    except Refused as error:
        if not probe.answered or (probe.loaded.sees and not isinstance(error, TooLong)):
            raise
        raise Inconclusive(f"The server takes no image: {error}.") from None
    counts = {"with_image": shown.reply.prompt_tokens, "without": alone.reply.prompt_tokens}
    added = (shown.reply.prompt_tokens or 0) - (alone.reply.prompt_tokens or 0) if all(counts.values()) else None
    if added is not None and added <= 1 and _ask(probe, "blue").text == shown.text:
        summary = "The server accepts an image and drops it: the prompt does not grow, and the answer does not change."
        return Result("fail" if probe.should_see else "warn", summary, counts, vision.IGNORED)
    return Result("pass", f"The server takes an image{f', as {added} tokens' if added else ''}.", counts)


def finite(probe: Probe) -> Result:
    """A server hides its rows, but values that are not finite leave no sound reply."""
    *texts, shown = probe.shared(_first)
    if not shown.broken:
        return Result("pass", "The reply to an image is sound text.", {"text": shown.whole})
    if any(answer.broken for answer in texts):
        raise Inconclusive("The replies are broken without an image too.")
    advice = "The projector's output may be NaN. Run `doctor --only vision` on its files, or keep it on the CPU."
    return Result("fail", f"Only the reply to an image is broken: {quote(shown.whole)}.", {"text": shown.whole}, advice)


def state(probe: Probe) -> Result:
    _, text, image = probe.shared(_first)
    _ask(probe, "blue")
    pairs = [(text, probe.ask(text.messages))]
    probe.endpoint.reset()
    return compare([*pairs, (image, _ask(probe, "red")), (text, probe.ask(text.messages))])
