"""The checks of the `vision` group that go by a model's answers, for a local model or a server.

The model is shown a red, a green and a blue picture, and is asked for the colour of each.
"""

import io
import os
import re
import tempfile
from itertools import combinations
from pathlib import Path
from typing import Any

from tokenglass.diagnostics.doctor.answer import Answer, commands
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import Image, Message, Text, read_image
from tokenglass.engine.text.images import from_bytes

COLOURS = {"red": (220, 20, 20), "green": (20, 170, 40), "blue": (20, 40, 220)}
QUESTION = "What color is this image? Answer in one word."
ANSWER_TOKENS = 12
IMAGE_IS_IGNORED = (
    "The image is dropped, or arrives blank. Check the projector, and that the client and server pass images on."
)

_REASONING_TOKENS = 16
_PICTURE_SIZE = 448, 112  # a strip makes the fewest tiles where every picture is scaled up
_COLOUR_NAME = re.compile(rf"\b(?:{'|'.join(COLOURS)})\b")

# The distance between two replies is in nats, between the logprobs of their first tokens.
_NO_CHANGE = 1e-3
_ROUNDING = 0.3  # what a prompt cache can cause
_NOTHING_IN_COMMON = 99  # stands for the distance between replies that share no likely first token
_NEAR_SHARE = 0.25  # a reply is near one of two others if it is within this share of the distance between them


def picture(colour: str, *, variant: int = 0) -> Image:
    """A plain picture of one colour. Each variant is another file with the same pixels, which no cache knows."""
    import PIL.Image

    pixels = PIL.Image.new("RGB", _PICTURE_SIZE, COLOURS[colour])
    dpi = 72 + variant
    file = io.BytesIO()
    pixels.save(file, "PNG", compress_level=0, dpi=(dpi, dpi))  # uncompressed, so that every colour has one size
    return from_bytes(file.getvalue(), f"{colour}.png")


def question_about(image: Image) -> Message:
    """A message that shows an image and asks for its colour."""
    return Message("user", [image, Text(QUESTION)])


def _ask(client: Client, image: Image) -> Answer:
    return client.ask([question_about(image)], max_tokens=ANSWER_TOKENS, reasoning_budget=_REASONING_TOKENS)


def _show_each_colour(client: Client) -> dict[str, Answer]:
    """The reply to each colour's picture, from an empty cache."""
    responses = {}
    for colour in COLOURS:
        client.backend.reset()
        responses[colour] = _ask(client, picture(colour))
    return responses


def _colour_named(response: Answer) -> str | None:
    """The colour in a reply. None if it names none, or several."""
    names = set(_COLOUR_NAME.findall(response.content.lower()))
    return names.pop() if len(names) == 1 else None


def _distance(first: Answer, second: Answer) -> float | None:
    """The largest difference between two replies in the logprob of a first token. None if either has no logprobs."""
    first_logprobs = dict(first.first_token_logprobs())
    second_logprobs = dict(second.first_token_logprobs())
    if not first_logprobs or not second_logprobs:
        return None
    in_both = first_logprobs.keys() & second_logprobs.keys()
    differences = [abs(first_logprobs[text] - second_logprobs[text]) for text in in_both]
    return max(differences, default=_NOTHING_IN_COMMON)


def _can_name_colours(client: Client) -> bool:
    """Whether the model can do the task when the picture is put into words."""
    names = []
    for colour in COLOURS:
        prompt = f"The image shows a plain {colour} background. {QUESTION}"
        response = client.ask(prompt, max_tokens=ANSWER_TOKENS, reasoning_budget=_REASONING_TOKENS)
        names.append(_colour_named(response))
    return names == list(COLOURS)


def _answers_differ(responses: dict[str, Answer]) -> bool:
    return len({response.content for response in responses.values()}) > 1


def _evidence(responses: dict[str, Answer]) -> dict[str, Any]:
    return {"answers": {colour: response.content[:80] for colour, response in responses.items()}}


def answers(client: Client) -> Result:
    """Fails if every picture gets one answer, with the same probabilities or from a model that can name colours.

    It only warns if the probabilities do move, or if a server was not expected to take images.
    """
    responses = client.shared(_show_each_colour)
    if _answers_differ(responses):
        return Result("pass", "Different images get different answers.", _evidence(responses))

    if all(response.is_blank for response in responses.values()) and not client.shared(_can_name_colours):
        raise Inconclusive("The replies are empty, and the model cannot name a colour that it is told either.")

    distances = [_distance(first, second) for first, second in combinations(responses.values(), 2)]
    spread = max((distance for distance in distances if distance is not None), default=None)
    one_answer = f"A red, a green and a blue image all get the answer {responses['red'].content!r:.60}"
    if spread is not None and spread < _NO_CHANGE:
        summary = f"{one_answer}, with the same probabilities."
    elif client.shared(_can_name_colours):
        summary = f"{one_answer}, though the model names a colour that it is told."
    else:
        raise Inconclusive(f"{one_answer}, but the model cannot name a colour that it is told either.")
    certain = client.should_see and (spread is None or spread < _ROUNDING)
    evidence = {**_evidence(responses), "spread": spread}
    return Result("fail" if certain else "warn", summary, evidence, IMAGE_IS_IGNORED, commands(*responses.values()))


def colours(client: Client) -> Result:
    """Fails if colours get each other's names. Warns if a model that can name colours misses most in the pictures."""
    responses = client.shared(_show_each_colour)
    names = {colour: _colour_named(response) for colour, response in responses.items()}
    misnamed = {colour: name for colour, name in names.items() if name != colour}
    if not misnamed:
        return Result("pass", "Red, green and blue are each named rightly.", _evidence(responses))

    permuted = set(misnamed) == set(misnamed.values())
    two_exchanged = any(name and misnamed.get(name) == colour for colour, name in misnamed.items())
    if permuted or two_exchanged:
        mistakes = " and ".join(f"{colour} is called {name}" for colour, name in misnamed.items() if name)
        advice = "The channels are in the wrong order, such as BGR for RGB, in the preprocessing or in the projector."
        reproduce = commands(*(responses[colour] for colour in misnamed))
        return Result("fail", f"Colours are swapped: {mistakes}.", _evidence(responses), advice, reproduce)
    if _answers_differ(responses) and len(misnamed) > 1 and client.shared(_can_name_colours):
        summary = f"The model does not name {' or '.join(misnamed)} in an image."
        advice = "Check that the projector is this model's own, and its mean and standard deviation."
        return Result("warn", summary, _evidence(responses), advice)
    raise Inconclusive("The answers do not name the colours, so they cannot show a swap.")


def cache(client: Client) -> Result:
    """Replaces a red picture by a blue one in the same file. Fails if that gets the red one's answer."""
    responses = client.shared(_show_each_colour)
    red = responses["red"]
    blue = responses["blue"]
    red_to_blue = _distance(red, blue) or 0
    if red.content == blue.content and red_to_blue < _ROUNDING:
        raise Inconclusive("The two images get the same answer from an empty cache too.")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "picture.png")
        first = _ask_through_file(client, path, "red")
        replaced = _ask_through_file(client, path, "blue")

    served_from_cache = replaced.content == red.content
    if red_to_blue:  # the logprobs tell the two apart, so they must point to red too
        replaced_to_red = _distance(replaced, red) or 0
        served_from_cache = served_from_cache and replaced_to_red < _NEAR_SHARE * red_to_blue
    evidence = {"before": red.content, "after": replaced.content, "expected": blue.content}
    if served_from_cache:
        advice = "A cache knows an image by its path, size or place, not by its pixels. Turn the prompt cache off."
        summary = "A new image in the old one's place gets the old one's answer."
        return Result("fail", summary, evidence, advice, commands(first, replaced))
    return Result("pass", "A new image at the same path is not served from the cache.", evidence)


def _ask_through_file(client: Client, path: Path, colour: str) -> Answer:
    """Write a picture to a file and ask about it. The file's size and time of change are the same for every colour."""
    path.write_bytes(picture(colour).data)
    os.utime(path, times=(0, 0))
    return _ask(client, read_image(path))


FUNCTIONS = group("vision", answers, colours, cache)
