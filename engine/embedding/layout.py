"""Deriving the chunk length, batch, micro-batch and pooling from a model and the settings."""

from typing import NamedTuple

from tokenglass.configs import InputError, Settings
from tokenglass.engine.embedding.results import Layout, Pooling
from tokenglass.engine.native.embedder import is_encoder_decoder
from tokenglass.engine.worker.model import Model

_MAX_DEFAULT_WINDOW = 2048  # a chunk is one micro-batch, whose attention grows with the square of its length
_MIN_TEXT_TOKENS = 4  # one character, under byte fallback

# How many tokens of chunks are packed into one batch. Attention spans the whole micro-batch, so on a CPU, packing more
# than its default costs more than the calls it saves.
_CPU_PACK = 256
_DEVICE_PACK = 1024
_MAX_PACK = 8192
_MAX_SEQUENCES = 256  # llama.cpp's limit
_SHORT_TEXT_TOKENS = 2  # a batch has enough sequences to be filled with texts this short

# The values of a GGUF's pooling_type.
_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last"}
_RANK_POOLING = 4


class _BatchLimit(NamedTuple):
    """A batch size that the user gave."""

    tokens: int
    flag: str


def unsuited(model: Model) -> str | None:
    """Why this model gives no embeddings; None if it does."""
    if model.header.get("pooling_type") == _RANK_POOLING:
        return f"{model.header.name} is a reranker, which scores pairs of texts and does not embed them"
    if is_encoder_decoder(model):
        return f"{model.header.name} is an encoder-decoder model, which is not supported as an embedder"
    return None


def special_tokens(model: Model) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    bare = model.vocab.encode("a")
    framed = model.vocab.encode("a", add_special=True)
    start = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def usual_window(model: Model) -> int:
    """The default length of a chunk: what the model was tuned on, which can be less than its positions allow."""
    tuned = model.header.metadata.get("tokenglass.max_sequence_length")
    known = [length for length in (tuned, model.trained_context) if isinstance(length, int) and length > 0]
    return min([_MAX_DEFAULT_WINDOW, *known])


def derive_layout(model: Model, settings: Settings, pooling: Pooling | None) -> tuple[Layout, list[str]]:
    """A layout that llama.cpp accepts, and a note wherever it is not what the settings would suggest."""
    reason = unsuited(model)
    if reason:
        raise InputError(reason)
    before, after = special_tokens(model)
    special = len(before) + len(after)
    limits = _batch_limits(settings)
    window, window_notes = _window(model, settings.context, min(limits, default=None), special)
    pack, pack_notes = _pack(model, limits, window)
    layout = Layout(
        model=model.header.name,
        window=window,
        special=special,
        pooling=_pooling(model, pooling),
        causal=model.generates,
        batch=max(window, pack),
        pack=pack,
        sequences=_sequences(model, pack, special),
        fingerprint=model.header.fingerprint,
    )
    return layout, window_notes + pack_notes


def _batch_limits(settings: Settings) -> list[_BatchLimit]:
    limits = []
    if settings.ubatch:
        limits.append(_BatchLimit(settings.ubatch, "-ub"))
    if settings.batch:
        limits.append(_BatchLimit(settings.batch, "-b"))
    return limits


def _window(model: Model, context: int | None, limit: _BatchLimit | None, special: int) -> tuple[int, list[str]]:
    """The most tokens in a chunk, with any notes on it. `context` is what was given to -c."""
    name = model.header.name
    usual = usual_window(model)
    trained = model.trained_context or _MAX_DEFAULT_WINDOW
    if context is None:
        window = usual
    elif context == 0:
        window = trained
    else:
        window = context
    if window > trained:
        raise InputError(
            f"-c {window} is beyond the {trained} positions that {name} was trained on; "
            "leave -c out, and longer texts are embedded in chunks"
        )

    notes = []
    if limit and limit.tokens < window:
        as_typed = f"{limit.flag} {limit.tokens}"
        if context is not None:
            raise InputError(
                f"a chunk of {window} tokens (-c) is pooled in one micro-batch, which {as_typed} cannot hold; "
                "leave either out"
            )
        window = limit.tokens
        notes.append(f"Chunks hold {window} tokens, not {usual}, so that each fits in {as_typed}.")

    shortest = special + _MIN_TEXT_TOKENS
    if window < shortest:
        raise InputError(f"a chunk size of {window} is too short: {name} needs {shortest} tokens or more")
    if usual < window and usual < _MAX_DEFAULT_WINDOW:
        notes.append(f"{name} was tuned on {usual} tokens; vectors of longer chunks may be worse.")
    return window, notes


def _pack(model: Model, limits: list[_BatchLimit], window: int) -> tuple[int, list[str]]:
    """Up to how many tokens chunks share a batch, with a note if that is not what -b or -ub says."""
    if not limits:
        default = _DEVICE_PACK if model.devices else _CPU_PACK
        return default, []
    asked = min(limit.tokens for limit in limits)
    largest_useful = max(window, _MAX_PACK)
    pack = min(asked, largest_useful)
    if all(limit.tokens == pack for limit in limits):
        return pack, []
    why = "a batch is pooled in one micro-batch" if pack == asked else "more would only cost memory"
    return pack, [f"The batch and micro-batch are both {pack}: {why}."]


def _sequences(model: Model, pack: int, special: int) -> int:
    """The most chunks in one batch."""
    if model.recurrent:  # each sequence would need a state of its own
        return 1
    short_chunks = pack // (special + _SHORT_TEXT_TOKENS)
    return min(_MAX_SEQUENCES, max(1, short_chunks))


def _pooling(model: Model, asked: Pooling | None) -> Pooling:
    """The pooling that was asked for, or else the model's own, or else the mean."""
    pooling = asked or _POOLINGS.get(model.header.get("pooling_type"), "mean")
    if pooling == "cls" and model.generates:
        raise InputError("cls pooling reads the first token, which in a causal model sees no other; use mean or last")
    return pooling
