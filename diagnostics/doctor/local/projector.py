"""The checks of the `vision` group that read a projector's rows, and the logits after them."""

from itertools import groupby

import numpy as np

from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.diagnostics.doctor.chat.vision import picture, question_about
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.local.state import compare_with_new_context
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine import Image, InputError, Message
from tokenglass.engine.errors import Unsupported
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.sequence import Floats, Sequence

_LEAST_DISTANCE = 0.02  # between the rows of a red and a blue image, relative to their size
_MOST_DRIFT = 0.25  # the distance between two encodings of one image, as a share of that between red and blue
_FETCH_AGAIN = "Convert or download the projector again."


def _encode(exam: Exam, image: Image) -> Floats:
    """The rows that the projector makes of an image, from all its tiles."""
    tiles = []
    exam.lab.expect_images(exam.settings)
    with exam.lab.sequence(exam.settings) as sequence:
        tile_ids = [token for token in sequence.image_ids(image) if token < 0]  # a tile is a run of one negative id
        for tile_id, run in groupby(tile_ids):
            exam.lab.progress("Encoding an image")
            tile = sequence.vision().tile(tile_id, len(list(run)))
            tiles.append(tile.rows)
    return np.concatenate(tiles).astype(np.float64)


def _require_finite(*encodings: Floats) -> None:
    if not all(np.isfinite(rows).all() for rows in encodings):
        raise Inconclusive("The rows are not finite.")


def _relative_distance(rows: Floats, other: Floats) -> float:
    size = np.linalg.norm(rows) + 1e-20  # never zero
    return float(np.linalg.norm(rows - other) / size)


def projector(exam: Exam) -> Result:
    """Loads the projector and gives it an image. Fails if it does not fit the model's width or vocabulary."""
    try:
        path = exam.lab.projector(exam.settings)
    except Unsupported:
        raise Inconclusive("The model has no projector.") from None
    except InputError as error:
        raise Inconclusive(f"{error}.") from None

    exam.lab.expect_images(exam.settings)
    with exam.lab.sequence(exam.settings) as sequence:
        try:
            ids = sequence.image_ids(picture("red"))
        except Unsupported as error:
            raise Inconclusive(f"It cannot run: {error}.") from None
        except InputError as error:
            advice = "Name this model's own projector with --mmproj."
            return Result("fail", f"The projector does not fit: {error}.", {"projector": str(path)}, advice)
        vision = sequence.vision()
        projector_type = vision.header.metadata.get("clip.projector_type")
        [image] = vision.images_in(ids)
    evidence = {"projector": str(path), "type": projector_type, "tiles": image.tiles, "tokens": image.tokens}
    return Result("pass", f"{path.name} fits the model's width and vocabulary.", evidence)


def finite(exam: Exam) -> Result:
    """Encodes an image. Fails if any of the projector's values is NaN or infinite."""
    rows = _encode(exam, picture("red"))
    non_finite = rows.size - int(np.isfinite(rows).sum())
    if non_finite:
        summary = f"{non_finite:,} of the projector's {rows.size:,} values are NaN or infinite."
        return Result("fail", summary, {"non_finite": non_finite}, f"{_FETCH_AGAIN} On a GPU, try --no-mmproj-offload.")
    norms = np.linalg.norm(rows, axis=1)
    evidence = {"rows": len(rows), "least_norm": figure(norms.min()), "greatest_norm": figure(norms.max())}
    return Result("pass", f"All {len(rows)} rows of an image are finite.", evidence)


def embeddings(exam: Exam) -> Result:
    """Encodes a red image, a blue one and a red one again. Fails if red is like blue, or unlike the other red."""
    red = _encode(exam, picture("red"))
    blue = _encode(exam, picture("blue"))
    red_again = _encode(exam, picture("red", variant=1))
    _require_finite(red, blue, red_again)

    distance = _relative_distance(red, blue)
    drift = _relative_distance(red, red_again)
    evidence = {"distance": figure(distance), "same_image_distance": figure(drift), "limit": _LEAST_DISTANCE}
    if distance < _LEAST_DISTANCE:
        summary = (
            f"A red and a blue image give the same embeddings (relative distance {distance:.2g}): the model is blind."
        )
        return Result("fail", summary, evidence, _FETCH_AGAIN)
    if drift > _MOST_DRIFT * distance:
        summary = f"One image gives other embeddings after another has been encoded (relative distance {drift:.2g})."
        return Result("fail", summary, evidence, "State leaks between images in the encoder. Report it.")
    return Result("pass", f"Different images give different embeddings (relative distance {distance:.2g}).", evidence)


def state(exam: Exam) -> Result:
    """Serves an image and a text, resets, and serves another of each. Fails if one differs from a new context's."""
    _require_finite(_encode(exam, picture("red")))
    red_question = question_about(picture("red"))
    chats_before_reset = [
        [red_question],
        [red_question, Message("assistant", "Red."), Message("user", "Name a fruit of that colour.")],
    ]
    chats_after_reset = [
        [question_about(picture("blue"))],
        [Message("user", "Name three rivers, and the sea of each.")],
    ]
    with exam.lab.sequence(exam.settings) as sequence:
        metadata = exam.header.metadata
        prompter = Prompter(sequence.vocab, metadata, sequence.image_ids)
        settings = exam.settings.changed(raw="tokenizer.chat_template" not in metadata, template=None)
        reply = sequence.vocab.encode(" It is a plain one.")
        requests = [prompter.build(chat, settings).ids + reply for chat in chats_before_reset + chats_after_reset]

    def reset_halfway(sequence: Sequence) -> None:
        if sequence.requests == len(chats_before_reset):
            sequence.reset()

    return compare_with_new_context(exam, "image, text, reset, image and text", requests, between=reset_halfway)


FUNCTIONS = group("vision", projector, finite, embeddings, state)
