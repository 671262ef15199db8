"""The job behind `tokenglass lens`: a prompt's next token by layer, alone or beside another run of it."""

from typing import Any

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare import forcing, lens, trials
from tokenglass.diagnostics.compare.divergence import Run
from tokenglass.diagnostics.compare.prediction import Prediction
from tokenglass.diagnostics.compare.reference import ORIGINAL, Basis
from tokenglass.engine import Request
from tokenglass.engine.events import Notice
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.growth import Growth
from tokenglass.engine.worker.lab import Lab

_SECOND = Basis("configuration B", "a fault that both configurations share")


def _rows(predictions: list[Prediction]) -> list[dict[str, Any]]:
    return [{"layer": layer, "top": each.top} for layer, each in enumerate(predictions)]


def _next(lab: Lab, settings: Settings, ids: list[int], top: int) -> list[Prediction]:
    return [row[0] for row in lens.look(lab, settings, ids, [], top)]


def _beside_original(
    lab: Lab, settings: Settings, ids: list[int], top: int, spec: str
) -> tuple[list[Prediction], int | None]:
    from tokenglass.diagnostics.doctor.original import checks, running

    if len(ids) > running.MOST_TOKENS:
        raise InputError(f"the prompt has {len(ids)} tokens, over the limit of {running.MOST_TOKENS} for --original")
    found = running.compare(lab, settings, checks.opened(lab, settings, spec), ids, lens=True)
    assert found.lens is not None
    with lab.vocabulary(settings) as vocab:
        return [lens.from_logprobs(vocab, row, top) for row in found.lens], found.layer


def _beside(
    lab: Lab, settings: Settings, ids: list[int], top: int, other: Settings
) -> tuple[list[Prediction], int | None]:
    shapes = []
    for each in (settings, other):
        model = lab.model(each)
        shapes.append(
            (
                model.layers,
                model.width,
                model.vocab.size,
                [model.vocab.piece(token) for token in ids if 0 <= token < model.vocab.size],
            )
        )
    if shapes[0] != shapes[1]:
        raise InputError("the two models differ in depth, width or vocabulary, so their layers cannot be compared")
    first, second = (Run(each, [], forcing.steps(ids, 32)) for each in (settings, other))
    return _next(lab, other, ids, top), trials.parting(lab, first, second, None, ids).layer


def through(lab: Lab, request: Request, top: int, original: str | None, other: Settings | None) -> dict[str, Any]:
    """The keys of `lens --json`."""
    request = request.advised(lab.advice(request.settings).values)
    with lab.sequence(settings := request.settings) as sequence:
        prompter, name = (
            Prompter(sequence.vocab, sequence.model.header.metadata, sequence.see),
            sequence.model.header.name,
        )
        growth = Growth(sequence, lab.advised(settings))
        rendered = prompter.fit(request.with_system(), settings, growth.limit, more_room=growth.remedy)
    settings = lab.sized_for(settings, len(rendered.ids))
    other = other and lab.sized_for(other, len(rendered.ids))
    dropped = [f"The {rendered.dropped} oldest messages no longer fit in the context."] * bool(rendered.dropped)
    told = prompter.idle_settings(settings)  # by loading
    for text in (*(each for each in prompter.idle_settings(settings, request.messages) if each not in told), *dropped):
        lab.emit(Notice(text))
    found = {"model": name, "prompt_ids": (ids := rendered.ids), "layers": _rows(_next(lab, settings, ids, top))}
    if original:
        basis, (theirs, layer) = ORIGINAL, _beside_original(lab, settings, ids, top, original)
    elif other:
        basis, (theirs, layer) = _SECOND, _beside(lab, settings, ids, top, other)
    else:
        return found
    return found | {
        "reference": basis.name,
        "blind_to": basis.blind_to,
        "reference_layers": _rows(theirs),
        "first_layer": layer,
    }
