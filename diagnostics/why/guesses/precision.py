"""Whether quantisation tipped a guess: the same tokens under the model at higher precision. It runs in the worker."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenglass.configs import InputError, Settings
from tokenglass.configs.schema import adapted
from tokenglass.diagnostics.compare.forcing import LocalReference
from tokenglass.diagnostics.compare.reference import ORIGINAL, Reference, Rows
from tokenglass.diagnostics.why.guesses.doubt import Doubt
from tokenglass.diagnostics.why.guesses.guess import Guess, Outcome, ReferenceResult, Rival
from tokenglass.engine import tiles
from tokenglass.engine.events import Step
from tokenglass.engine.models.convert import upstream
from tokenglass.engine.models.gguf.cursor import Array
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.worker.lab import Lab, Vocab
from tokenglass.engine.worker.sequence import Floats

# The reference must find its own choice this many times as likely as the guess. Less can come from a batch's shape.
_CLEAR_MARGIN = 1.25
_UNQUANTISED_BITS = 16
_NORM_TOLERANCE = 0.01  # relative; it allows for a conversion by way of BF16
_LONGEST_FOR_ORIGINAL = 1024  # tokens, because transformers holds every layer's output for all of them


class Place(NamedTuple):
    """A guess among the tokens of its prompt and reply."""

    guess: Guess
    doubt: Doubt
    context: list[int]  # the tokens before it
    ids: list[int]  # its own
    first_choices: list[int]  # the file's likeliest token in place of each of those


class _Preference(NamedTuple):
    """Another fact that the reference would begin at one of a guess's tokens."""

    offset: int  # among the guess's ids
    rival: Rival
    margin: float  # how many times as likely its token is as the guess's


@dataclass
class _Checkpoint:
    """The original under transformers, as a `Reference`. It gives every position from the first output on."""

    name: str
    settings: Settings
    spec: str

    def logprobs(self, lab: Lab, ids: list[int], calls: list[Step] | None = None) -> Rows:
        from tokenglass.diagnostics.compare.original.same_model import open_original
        from tokenglass.diagnostics.compare.original.transformers_process import PassTask, run_passes

        original = open_original(lab, self.settings, self.spec)
        first = min((call.start + len(call.tokens) - call.outputs for call in calls or []), default=0)
        layers = lab.model(self.settings).layers
        architecture = original.header.architecture
        task = PassTask(ids, layers, scored=len(ids) - first, architecture=architecture, roundings={}, lens=False)
        lab.close()  # so that the two models need not fit in memory together
        passes = run_passes(lab, self.settings, original.folder, task, layer_outputs=None)
        return enumerate(passes.exact.logprobs, first)


def judge(lab: Lab, settings: Settings, places: list[Place], reference: str | None, original: str | None) -> None:
    """Give each guess the result of the `reference` file, or else of the `original` checkpoint."""
    if reference:
        reference_settings = _reference_settings(settings, reference)
        name = lab.header(reference_settings).quantisation
        _compare(lab, settings, places, LocalReference(name, reference_settings))
    elif original:
        comparable = []
        for place in places:
            obstacle = _obstacle_for_original(lab.advised(settings), place)
            if obstacle:
                place.guess.reference = ReferenceResult(ORIGINAL.name, "not_tested", note=obstacle)
            else:
                comparable.append(place)
        if comparable:
            _compare(lab, settings, comparable, _Checkpoint(ORIGINAL.name, settings, original))


def _reference_settings(settings: Settings, reference: str) -> Settings:
    """The user's set-up with the other file, of which fewer layers may fit on a device."""
    return settings.changed(model=reference, gpu_layers=0 if settings.gpu_layers == 0 else "auto")


def _obstacle_for_original(settings: Settings, place: Place) -> str | None:
    if not upstream.installed():
        return "running it needs the `original` extra"
    if adapted(settings):
        return f"it cannot be given this reply's {', '.join(adapted(settings))}"
    if tiles.text_only(place.context) != place.context:
        return "it cannot be given this reply's image"
    if len(place.context) + len(place.ids) > _LONGEST_FOR_ORIGINAL:
        return f"it is run on only the first {_LONGEST_FOR_ORIGINAL} tokens"
    return None


def _compare(lab: Lab, settings: Settings, places: list[Place], reference: Reference) -> None:
    """Run the reference once over the reply, up to its last guess."""
    ids = (places[-1].context + places[-1].ids)[:-1]
    positions: set[int] = set()
    for place in places:
        positions.update(_positions(place))
    calls = []
    start = 0
    for position in sorted(positions):
        calls.append(Step(start, ids[start : position + 1], outputs=1))
        start = position + 1
    rows = {position: row for position, row in reference.logprobs(lab, ids, calls) if position in positions}

    is_quantised = _bits_per_weight(lab.header(settings)) < _UNQUANTISED_BITS
    with lab.vocabulary(settings) as vocab:
        for place in places:
            place_rows = [rows[position][: vocab.size] for position in _positions(place)]  # it may be padded
            place.guess.reference = _result(reference.name, place, place_rows, vocab, is_quantised=is_quantised)


def _positions(place: Place) -> range:
    """The positions whose logits give the guess's tokens."""
    first = len(place.context) - 1
    return range(first, first + len(place.ids))


def _result(name: str, place: Place, rows: list[Floats], vocab: Vocab, *, is_quantised: bool) -> ReferenceResult:
    if any(np.isnan(row).any() for row in rows):
        return ReferenceResult(name, "not_tested", note="its logits are not finite")
    probability = math.exp(sum(float(row[token]) for row, token in zip(rows, place.ids, strict=True)))
    preference = _preference(place, rows, vocab)
    outcome: Outcome = "undecided"
    if not place.guess.first_choice:
        outcome = "sampled"
    elif [int(row.argmax()) for row in rows] == place.ids:
        outcome = "same"
    elif preference and is_quantised and preference.margin >= _CLEAR_MARGIN:
        file_chose_it = place.first_choices[preference.offset] == place.ids[preference.offset]
        outcome = "tipped" if file_chose_it else "undecided"
    return ReferenceResult(name, outcome, probability, preference.rival if preference else None)


def _preference(place: Place, rows: list[Floats], vocab: Vocab) -> _Preference | None:
    """The reference's first choice where it first leaves the guess, if that begins another fact."""
    doubt = place.doubt
    path_logprob = 0.0
    for offset, (token, row) in enumerate(zip(doubt.tokens, rows, strict=False)):
        if len(token.ids) != 1:  # a server's chunk, which has no one place to part at
            return None
        best = int(row.argmax())
        if best != token.ids[0]:
            text = doubt.rival_start(offset, vocab.bytes_of(best).decode(errors="backslashreplace"))
            if not text or doubt.has_dropped(offset, best):
                return None
            is_whole = any(rival.whole and rival.text == text for rival in place.guess.rivals)
            rival = Rival(text, math.exp(path_logprob + float(row[best])), whole=is_whole)
            return _Preference(offset, rival, margin=math.exp(float(row[best] - row[token.ids[0]])))
        path_logprob += float(row[best])
    return None


def check_reference(lab: Lab, settings: Settings, reference: str) -> None:
    """Raise InputError unless `reference` is a file of the same model at higher precision."""
    header = lab.header(settings)
    other = lab.header(_reference_settings(settings, reference))
    name = other.path.name
    if _token_list(other) != _token_list(header):
        raise InputError(f"{name} cannot be the reference: its vocabulary is not that of {header.path.name}")
    if not _has_same_weights(lab, header, other):
        raise InputError(f"{name} cannot be the reference: it is another model than {header.path.name}")
    if _bits_per_weight(other) <= _bits_per_weight(header):
        precisions = f"{other.quantisation} is not of higher precision than {header.quantisation}"
        raise InputError(f"{name} cannot be the reference: {precisions}")


def _token_list(header: Header) -> object:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return tokens.read() if isinstance(tokens, Array) else tokens


def _bits_per_weight(header: Header) -> float:
    return 8 * sum(tensor.nbytes for tensor in header.tensors) / max(1, header.parameters)


def _has_same_weights(lab: Lab, header: Header, other: Header) -> bool:
    """Whether two files have the same shapes and the same norms, which no quantisation changes and a fine-tune does."""
    if header.architecture != other.architecture or header.get("block_count") != other.get("block_count"):
        return False
    other_tensors = {tensor.name: tensor for tensor in other.tensors}
    for tensor in header.tensors:
        counterpart = other_tensors.get(tensor.name)
        if not counterpart:  # one file may store a tied output matrix, and the other not
            continue
        if tensor.shape != counterpart.shape:
            return False
        if tensor.name.endswith("norm.weight"):
            norm = lab.weights(tensor).rows([0])
            other_norm = lab.weights(counterpart).rows([0])
            if np.linalg.norm(norm - other_norm) > _NORM_TOLERANCE * np.linalg.norm(norm):
                return False
    return True
