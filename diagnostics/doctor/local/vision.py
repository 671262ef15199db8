"""The checks of the `vision` group that read a projector's rows and the logits after them."""

from itertools import count, groupby

import numpy as np

from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.diagnostics.doctor.local.exam import Exam, Inconclusive, Result, group
from tokenglass.diagnostics.doctor.local.state import judge
from tokenglass.diagnostics.doctor.vision import picture, showing
from tokenglass.engine import Image, InputError, Message
from tokenglass.engine.errors import Unsupported
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.sequence import Floats

_DIFFERENT = 0.02  # the least relative distance between the rows of a red and a blue image
_CONVERT = "Convert or download the projector again."


def _rows(exam: Exam, image: Image) -> Floats:
    with exam.lab.sequence(exam.settings) as sequence:
        found = []
        for token, run in groupby(token for token in sequence.see(image) if token < 0):
            exam.lab.progress("Encoding an image")
            found.append(sequence.vision().tile(token, len(list(run))).rows)
    return np.concatenate(found).astype(np.float64)


def projector(exam: Exam) -> Result:
    try:
        path = exam.lab.projector(exam.settings)
    except InputError as error:
        raise Inconclusive("The model has no projector." if isinstance(error, Unsupported) else f"{error}.") from None
    with exam.lab.sequence(exam.settings) as sequence:
        try:
            ids = sequence.see(picture("red"))
        except Unsupported as error:
            raise Inconclusive(f"It cannot run: {error}.") from None
        except InputError as error:
            advice = "Name this model's own projector with --mmproj."
            return Result("fail", f"The projector does not fit: {error}.", {"projector": str(path)}, advice)
        kind, (seen,) = sequence.vision().header.metadata.get("clip.projector_type"), sequence.vision().seen(ids)
    evidence = {"projector": str(path), "type": kind, "tiles": seen.tiles, "tokens": seen.tokens}
    return Result("pass", f"{path.name} fits the model's width and vocabulary.", evidence)


def finite(exam: Exam) -> Result:
    rows = _rows(exam, picture("red"))
    if bad := rows.size - int(np.isfinite(rows).sum()):
        summary = f"{bad:,} of the projector's {rows.size:,} values are NaN or infinite."
        return Result("fail", summary, {"non_finite": bad}, f"{_CONVERT} On a GPU, try --no-mmproj-offload.")
    lengths = np.linalg.norm(rows, axis=1)
    evidence = {"rows": len(rows), "least_norm": figure(lengths.min()), "greatest_norm": figure(lengths.max())}
    return Result("pass", f"All {len(rows)} rows of an image are finite.", evidence)


def embeddings(exam: Exam) -> Result:
    red, blue, again = (_rows(exam, picture(*each)) for each in (("red", 0), ("blue", 0), ("red", 1)))
    if not all(np.isfinite(rows).all() for rows in (red, blue, again)):
        raise Inconclusive("The rows are not finite.")
    apart, drift = (float(np.linalg.norm(red - other) / (np.linalg.norm(red) + 1e-20)) for other in (blue, again))
    evidence = {"distance": figure(apart), "same_image_distance": figure(drift), "limit": _DIFFERENT}
    if apart < _DIFFERENT:
        summary = (
            f"A red and a blue image give the same embeddings (relative distance {apart:.2g}): the model is blind."
        )
        return Result("fail", summary, evidence, _CONVERT)
    if drift > apart / 4:
        summary = f"One image gives other embeddings after another has been encoded (relative distance {drift:.2g})."
        return Result("fail", summary, evidence, "State leaks between images in the encoder. Report it.")
    return Result("pass", f"Different images give different embeddings (relative distance {apart:.2g}).", evidence)


def state(exam: Exam) -> Result:
    first = [showing(picture("red")), Message("assistant", "Red."), Message("user", "Name a fruit of that colour.")]
    chats = first[:1], first, [showing(picture("blue"))], [Message("user", "Name three rivers, and the sea of each.")]
    if not np.isfinite(_rows(exam, picture("red"))).all():
        raise Inconclusive("The rows are not finite.")
    with exam.lab.sequence(exam.settings) as sequence:
        prompter = Prompter(sequence.vocab, exam.header.metadata, sequence.see)
        settings = exam.settings.changed(raw="tokenizer.chat_template" not in exam.header.metadata, template=None)
        requests = [prompter.build(chat, settings).ids + sequence.vocab.encode(" It is a plain one.") for chat in chats]
    turns = count()
    return judge(
        exam, "image, text, reset, image and text", requests, [], lambda s: s.reset() if next(turns) == 1 else None
    )


CHECKS = group("vision", projector, finite, embeddings, state)
