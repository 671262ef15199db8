"""Deriving the chunk length, batch, micro-batch and pooling from a model and the settings."""

from tokenglass.configs import InputError, Settings
from tokenglass.engine.embedding.results import Layout, Pooling
from tokenglass.engine.native.embedder import is_encoder_decoder
from tokenglass.engine.worker.model import Model

LONGEST_DEFAULT = 2048  # a chunk is one micro-batch, whose attention grows with the square of its length
# Attention spans the whole micro-batch, so on a CPU packing more than this costs more than the calls it saves.
PACK, DEVICE_PACK, LARGEST_PACK = 256, 1024, 8192
MOST_SEQUENCES = 256  # llama.cpp's limit
LEAST_TEXT = 4  # tokens: one character, under byte fallback
_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last"}
_RANK = 4


def unsuited(model: Model) -> str | None:
    """Why this model gives no embeddings."""
    if model.header.get("pooling_type") == _RANK:
        return f"{model.header.name} is a reranker, which scores pairs of texts and does not embed them"
    if is_encoder_decoder(model):
        return f"{model.header.name} is an encoder-decoder model, which is not supported as an embedder"
    return None


def special_tokens(model: Model) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    bare, whole = model.vocab.encode("a"), model.vocab.encode("a", add_special=True)
    at = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:at], whole[at + len(bare) :]


def usual_window(model: Model) -> int:
    """The length that the model was tuned on, which can be less than its positions allow."""
    tuned = model.header.metadata.get("tokenglass.max_sequence_length")
    known = [length for length in (tuned, model.trained_context) if isinstance(length, int) and length > 0]
    return min([LONGEST_DEFAULT, *known])


def derive(model: Model, settings: Settings, pooling: Pooling | None) -> tuple[Layout, list[str]]:
    """A layout that llama.cpp accepts, and a note wherever it is not what the settings would suggest."""
    if reason := unsuited(model):
        raise InputError(reason)
    name, usual, trained = model.header.name, usual_window(model), model.trained_context or LONGEST_DEFAULT
    special, notes = sum(map(len, special_tokens(model))), []
    given = [(size, flag) for size, flag in ((settings.ubatch, "-ub"), (settings.batch, "-b")) if size]
    most, flag = min(given, default=(0, ""))

    window = usual if settings.context is None else settings.context or trained
    if window > trained:
        raise InputError(
            f"-c {window} is beyond the {trained} positions that {name} was trained on; "
            "leave -c out, and longer texts are embedded in chunks"
        )
    if 0 < most < window:
        if settings.context is not None:
            raise InputError(
                f"a chunk of {window} tokens (-c) is pooled in one micro-batch, which {flag} {most} cannot hold; "
                "leave either out"
            )
        window = most
        notes.append(f"Chunks hold {most} tokens, not {usual}, so that each fits in {flag} {most}.")
    if window < special + LEAST_TEXT:
        raise InputError(f"a chunk size of {window} is too short: {name} needs {special + LEAST_TEXT} tokens or more")
    if usual < window and usual < LONGEST_DEFAULT:
        notes.append(f"{name} was tuned on {usual} tokens; vectors of longer chunks may be worse.")

    pack = min(most, max(window, LARGEST_PACK)) or (DEVICE_PACK if model.devices else PACK)
    if any(size != pack for size, _ in given):
        why = "a batch is pooled in one micro-batch" if pack == most else "more would only cost memory"
        notes.append(f"The batch and micro-batch are both {pack}: {why}.")
    sequences = 1 if model.recurrent else min(MOST_SEQUENCES, max(1, pack // (special + 2)))  # each has its own state
    layout = Layout(
        model=name,
        window=window,
        special=special,
        pooling=_pooling(model, pooling),
        causal=model.generates,
        batch=max(window, pack),
        pack=pack,
        sequences=sequences,
        fingerprint=model.header.fingerprint,
    )
    return layout, notes


def _pooling(model: Model, asked: Pooling | None) -> Pooling:
    pooling = asked or _POOLINGS.get(model.header.get("pooling_type"), "mean")
    if pooling == "cls" and model.generates:
        raise InputError("cls pooling reads the first token, which in a causal model sees no other; use mean or last")
    return pooling
