"""The checks of the `vision` group that go by a model's answers, for a local model or a server."""

import io
import os
import re
import tempfile
from itertools import combinations
from pathlib import Path
from typing import Any

from tokenglass.diagnostics.doctor.chat.asker import Asker, Heard
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import Image, Message, Text, read_image
from tokenglass.engine.text.images import from_bytes

COLOURS = {"red": (220, 20, 20), "green": (20, 170, 40), "blue": (20, 40, 220)}
QUESTION = "What color is this image? Answer in one word."
_SIZE = 448, 112  # a strip makes the fewest tiles where every picture is scaled up
_SAME, _ROUNDING = 1e-3, 0.3  # nats between two first tokens' logprobs: no change at all, and what a cache can cause
IGNORED = "The image is dropped, or arrives blank. Check the projector, and that the client and server pass images on."


def picture(colour: str, copy: int = 0) -> Image:
    """Each `copy` is another file with the same pixels, which no cache knows."""
    from PIL import Image as pillow

    pillow.new("RGB", _SIZE, COLOURS[colour]).save(data := io.BytesIO(), "PNG", compress_level=0, dpi=(72 + copy,) * 2)
    return from_bytes(data.getvalue(), f"{colour}.png")


def showing(image: Image) -> Message:
    return Message("user", [image, Text(QUESTION)])


def _ask(asker: Asker, image: Image) -> Heard:
    return asker.ask(showing(image), again=True, max_tokens=12)


def shown(asker: Asker) -> dict[str, Heard]:
    """The reply to each colour, from an empty cache."""
    found = {}
    for colour in COLOURS:
        asker.backend.reset()
        found[colour] = _ask(asker, picture(colour))
    return found


def _named(heard: Heard) -> str | None:
    names = set(re.findall(rf"\b(?:{'|'.join(COLOURS)})\b", heard.answer.lower()))
    return names.pop() if len(names) == 1 else None


def _distance(first: Heard, second: Heard) -> float | None:
    """How far apart the probabilities of their first tokens are, if they are known."""
    tops = [{each.text: each.logprob for token in h.reply.tokens[:1] for each in token.top} for h in (first, second)]
    common = tops[0].keys() & tops[1].keys()
    return max((abs(tops[0][text] - tops[1][text]) for text in common), default=99) if all(tops) else None


def _names_colours(asker: Asker) -> bool:
    """Whether the model can do the task when the picture is put into words."""
    asked = (f"The image shows a plain {colour} background. {QUESTION}" for colour in COLOURS)
    return [_named(asker.ask(text, max_tokens=12)) for text in asked] == [*COLOURS]


def evidence(heard: dict[str, Heard]) -> dict[str, Any]:
    return {"answers": {colour: each.answer[:80] for colour, each in heard.items()}}


def answers(asker: Asker) -> Result:
    heard = asker.shared(shown)
    if len({each.answer for each in heard.values()}) > 1:
        return Result("pass", "Different images get different answers.", evidence(heard))
    distances = [_distance(*pair) for pair in combinations(heard.values(), 2)]
    spread = max((each for each in distances if each is not None), default=None)
    same = f"A red, a green and a blue image all get the answer {heard['red'].answer!r:.60}"
    if spread is not None and spread < _SAME:
        summary = f"{same}, with the same probabilities."
    elif _names_colours(asker):
        summary = f"{same}, though the model names a colour that it is told."
    else:
        raise Inconclusive(f"{same}, but the model cannot name a colour that it is told either.")
    certain = asker.should_see and (spread or 0) < _ROUNDING
    return Result("fail" if certain else "warn", summary, evidence(heard) | {"spread": spread}, IGNORED)


def colours(asker: Asker) -> Result:
    heard = asker.shared(shown)
    named = {colour: _named(each) for colour, each in heard.items()}
    wrong = {colour: name for colour, name in named.items() if name != colour}
    if not wrong:
        return Result("pass", "Red, green and blue are each named rightly.", evidence(heard))
    if {*wrong} == {*wrong.values()} or any(wrong.get(name or "") == colour for colour, name in wrong.items()):
        said = " and ".join(f"{colour} is called {name}" for colour, name in wrong.items() if name)
        advice = "The channels are in the wrong order, such as BGR for RGB, in the preprocessing or in the projector."
        return Result("fail", f"Colours are swapped: {said}.", evidence(heard), advice)
    if len({each.answer for each in heard.values()}) > 1 and len(wrong) > 1 and _names_colours(asker):
        advice = "Check that the projector is this model's own, and its mean and standard deviation."
        return Result("warn", f"The model does not name {' or '.join(wrong)} in an image.", evidence(heard), advice)
    raise Inconclusive("The answers do not name the colours, so they cannot show a swap.")


def cache(asker: Asker) -> Result:
    """One path, one size, one time of change and one question; only the pixels differ."""
    old, new = (heard := asker.shared(shown))["red"], heard["blue"]
    apart = _distance(old, new) or 0
    if old.answer == new.answer and apart < _ROUNDING:
        raise Inconclusive("The two images get the same answer from an empty cache too.")
    with tempfile.TemporaryDirectory() as folder:
        for colour in ("red", "blue"):
            (path := Path(folder, "picture.png")).write_bytes(picture(colour).data)
            os.utime(path, (0, 0))
            second = _ask(asker, read_image(path))
    near_old = (_distance(second, old) or 0) < apart / 4
    found = {"before": old.answer, "after": second.answer, "expected": new.answer}
    if second.answer == old.answer and (near_old or (not apart and old.answer != new.answer)):
        advice = "A cache knows an image by its path, size or place, not by its pixels. Turn the prompt cache off."
        return Result("fail", "A new image in the old one's place gets the old one's answer.", found, advice)
    return Result("pass", "A new image at the same path is not served from the cache.", found)


CHECKS = group("vision", answers, colours, cache)
