"""The job behind `tokenglass lens`: a prompt's next token by layer, alone or beside another run of that prompt."""

from typing import Any, NamedTuple

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare import forcing, lens, trials
from tokenglass.diagnostics.compare.divergence import Run
from tokenglass.diagnostics.compare.prediction import Prediction
from tokenglass.diagnostics.compare.reference import ORIGINAL, OTHER_CONFIGURATION, Basis
from tokenglass.engine import Request
from tokenglass.engine.events import Notice
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.growth import Growth
from tokenglass.engine.worker.lab import Lab


class _SecondSide(NamedTuple):
    """Another run of the prompt, to stand beside the model's own."""

    basis: Basis
    predictions: list[Prediction]  # by layer
    first_layer: int | None  # that differs by more than rounding explains


def report(lab: Lab, request: Request, top: int, original: str | None, other: Settings | None) -> dict[str, Any]:
    """Give the keys of `lens --json`. The second side, if any, is the `original` checkpoint or the `other` settings."""
    request = request.advised(lab.advice(request.settings).values)
    if request.images:
        lab.expect_images(request.settings)
    ids = _prompt_ids(lab, request)
    settings = lab.sized_for(request.settings, len(ids))
    if other:
        other = lab.sized_for(other, len(ids))
    result = {
        "model": lab.header(settings).name,
        "prompt_ids": ids,
        "layers": _layer_rows(_next_token_by_layer(lab, settings, ids, top)),
    }
    if original:
        second = _original_side(lab, settings, ids, top, original)
    elif other:
        second = _other_side(lab, settings, ids, top, other)
    else:
        return result
    return result | {
        "reference": second.basis.name,
        "blind_to": second.basis.blind_to,
        "reference_layers": _layer_rows(second.predictions),
        "first_layer": second.first_layer,
    }


def _prompt_ids(lab: Lab, request: Request) -> list[int]:
    """Render the request's prompt as a chat would, with the same notices about what has no effect or does not fit."""
    settings = request.settings
    with lab.sequence(settings) as sequence:
        prompter = Prompter(sequence.vocab, sequence.model.header.metadata, sequence.image_ids)
        growth = Growth(sequence, lab.advised(settings))
        rendered = prompter.fit(request.with_system(), settings, growth.limit, bound=growth.bound)
    notices_from_loading = prompter.idle_settings(settings)
    for notice in prompter.idle_settings(settings, request.messages):
        if notice not in notices_from_loading:
            lab.emit(Notice(notice))
    if rendered.dropped:
        lab.emit(Notice(f"The {rendered.dropped} oldest messages no longer fit in the context."))
    return rendered.ids


def _next_token_by_layer(lab: Lab, settings: Settings, ids: list[int], top: int) -> list[Prediction]:
    return [predictions[0] for predictions in lens.predictions_by_layer(lab, settings, ids, chosen=[], top=top)]


def _layer_rows(predictions: list[Prediction]) -> list[dict[str, Any]]:
    return [{"layer": layer, "top": prediction.top} for layer, prediction in enumerate(predictions)]


def _original_side(lab: Lab, settings: Settings, ids: list[int], top: int, spec: str) -> _SecondSide:
    """Run the prompt through the original checkpoint under transformers."""
    from tokenglass.diagnostics.compare.original import activations
    from tokenglass.diagnostics.compare.original.same_model import open_original

    limit = activations.MOST_TOKENS
    if len(ids) > limit:
        raise InputError(f"the prompt has {len(ids)} tokens, over the limit of {limit} for --original")
    original = open_original(lab, settings, spec)
    comparison = activations.compare(lab, settings, original, ids, lens=True)
    assert comparison.lens_logprobs is not None
    with lab.vocabulary(settings) as vocab:
        predictions = [lens.from_logprobs(vocab, logprobs, top) for logprobs in comparison.lens_logprobs]
    return _SecondSide(ORIGINAL, predictions, comparison.first_layer)


def _other_side(lab: Lab, settings: Settings, ids: list[int], top: int, other: Settings) -> _SecondSide:
    """Run the prompt under other settings, which may name another file of the same model."""
    if _layout(lab, settings, ids) != _layout(lab, other, ids):
        raise InputError("the two models differ in depth, width or vocabulary, so their layers cannot be compared")
    predictions = _next_token_by_layer(lab, other, ids, top)
    plan = forcing.steps(ids, forcing.CALL_SIZE)
    run_a = Run(settings, history=[], plan=plan)
    run_b = Run(other, history=[], plan=plan)
    departure = trials.locate_departure(lab, good=run_a, bad=run_b, cured=None, tokens=ids)
    return _SecondSide(OTHER_CONFIGURATION, predictions, departure.layer)


def _layout(lab: Lab, settings: Settings, ids: list[int]) -> dict[str, object]:
    """Load a model, and give what another must share with it for their layers to be compared on these tokens."""
    model = lab.model(settings)
    vocab = model.vocab
    return {
        "layers": model.layers,
        "width": model.width,
        "vocabulary_size": vocab.size,
        "pieces": [vocab.piece(token) for token in ids if 0 <= token < vocab.size],
    }
