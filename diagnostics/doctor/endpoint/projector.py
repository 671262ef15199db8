"""The checks of the `vision` group for what a server shows of its projector.

They test that it takes an image, and that its replies stay sound around one.
"""

from typing import NamedTuple

from tokenglass.diagnostics.doctor.answer import Answer, commands, quote
from tokenglass.diagnostics.doctor.chat import vision
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.state import Rerun, ask_again, judge_reruns
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.engine.remote.errors import Refused, TooLong

_MOST_TOKENS_OF_DROPPED_IMAGE = 1  # a prompt that grows by no more than this holds no image


class _FirstAnswers(NamedTuple):
    """Two replies from before the server met any image, and the reply to its first."""

    without_image: Answer  # to the question about a colour
    other_text: Answer
    with_image: Answer


def _show(client: Client, colour: str) -> Answer:
    return client.ask([vision.question_about(vision.picture(colour))], max_tokens=vision.ANSWER_TOKENS)


def _first_answers(client: Client) -> _FirstAnswers:
    without_image = client.ask(vision.QUESTION, max_tokens=vision.ANSWER_TOKENS)
    other_text = client.ask(prompts.CAPITAL)
    with_image = _show(client, "red")
    return _FirstAnswers(without_image, other_text, with_image)


def projector(client: Client) -> Result:
    """Fails if the server accepts an image, and neither the prompt grows nor the answer changes.

    It only warns of that if the server was not expected to take images.
    """
    if client.loaded.sees is False:
        raise Inconclusive("The server says that its model takes no images.")
    try:
        answers = client.shared(_first_answers)
    except Refused as error:
        should_have_taken_it = client.loaded.sees and not isinstance(error, TooLong)
        if should_have_taken_it or not client.answered:
            raise
        raise Inconclusive(f"The server takes no image: {error}.") from None

    tokens_with = answers.with_image.reply.prompt_tokens
    tokens_without = answers.without_image.reply.prompt_tokens
    evidence = {"with_image": tokens_with, "without": tokens_without}
    if not tokens_with or not tokens_without:
        return Result("pass", "The server takes an image.", evidence)

    image_tokens = tokens_with - tokens_without
    if image_tokens <= _MOST_TOKENS_OF_DROPPED_IMAGE:
        blue = _show(client, "blue")
        if blue.text == answers.with_image.text:
            summary = (
                "The server accepts an image and drops it: the prompt does not grow, and the answer does not change."
            )
            reproduce = commands(answers.without_image, answers.with_image, blue)
            return Result(
                "fail" if client.should_see else "warn", summary, evidence, vision.IMAGE_IS_IGNORED, reproduce
            )
    size = f", as {image_tokens} tokens" if image_tokens else ""
    return Result("pass", f"The server takes an image{size}.", evidence)


def finite(client: Client) -> Result:
    """Fails if only the reply to an image is broken.

    A server hides the projector's rows, but values that are not finite leave no sound reply.
    """
    answers = client.shared(_first_answers)
    text = answers.with_image.full_text
    if answers.with_image.is_blank and not answers.with_image.broken:
        raise Inconclusive("The reply to an image is empty.")
    if not answers.with_image.broken:
        return Result("pass", "The reply to an image is sound text.", {"text": text})
    if answers.without_image.broken or answers.other_text.broken:
        raise Inconclusive("The replies are broken without an image too.")
    advice = "The projector's output may be NaN. Run `doctor --only vision` on its files, or keep it on the CPU."
    summary = f"Only the reply to an image is broken: {quote(text)}."
    return Result("fail", summary, {"text": text}, advice, commands(answers.with_image))


def state(client: Client) -> Result:
    """Repeats a text after another image and then, with the prompt cache reset, the first image and the text.

    Fails if a reply changes by more than rounding explains, and warns if there are no logprobs to tell by.
    """
    answers = client.shared(_first_answers)
    _show(client, "blue")
    text_after_image = ask_again(client, answers.other_text)
    client.endpoint.reset()
    image_after_reset = Rerun(answers.with_image, _show(client, "red"))
    text_after_reset = ask_again(client, answers.other_text)
    return judge_reruns(client, [text_after_image, image_after_reset, text_after_reset])
