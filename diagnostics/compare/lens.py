"""The logit lens: each layer's output through the model's final norm and output matrix. It runs in the worker."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare import states
from tokenglass.diagnostics.compare.prediction import Guess, Prediction
from tokenglass.engine.worker.lab import Lab, Vocab
from tokenglass.engine.worker.sequence import Floats, likeliest

_ROWS = 4096  # of the output matrix at a time, so that memory does not grow with the vocabulary
_AGREEMENT = 0.98  # the least correlation of the last layer's lens with the real logits


@dataclass
class _Head:
    """The end of the model, rebuilt from the file. `fit` finds what the file does not say, and proves it right."""

    lab: Lab
    settings: Settings
    centred: bool = False
    scale: float = 1.0

    def __post_init__(self) -> None:
        self.header = header = self.lab.header(self.settings)
        tables = {
            tensor.name: self.lab.weights(tensor) for tensor in header.tensors if not tensor.name.startswith("blk")
        }
        self.matrix = tables.get("output.weight") or tables["token_embd.weight"]
        names = "output_norm.weight", "output_norm.bias", "output.bias"
        self.gain, self.shift, self.bias = (tables[name].rows([0])[0] if name in tables else None for name in names)
        self.epsilon = header.get("attention.layer_norm_rms_epsilon") or header.get(
            "attention.layer_norm_epsilon", 1e-5
        )
        self.cap = header.get("final_logit_softcapping")

    def normed(self, rows: Floats) -> Floats:
        rows = rows - rows.mean(axis=1, keepdims=True) * self.centred
        rows = rows / np.sqrt((rows * rows).mean(axis=1, keepdims=True) + np.float32(self.epsilon))
        normed: Floats = rows * (1 if self.gain is None else self.gain) + (0 if self.shift is None else self.shift)
        return normed

    def finish(self, products: Floats, tokens: slice | list[int]) -> Floats:
        logits = (products + (0 if self.bias is None else self.bias[tokens])) * np.float32(self.scale)
        return np.tanh(logits / np.float32(self.cap)) * np.float32(self.cap) if self.cap else logits

    def logits(self, normed: Floats) -> Iterator[tuple[int, Floats]]:
        for number, block in enumerate(self.matrix.blocks(_ROWS * self.matrix.width)):
            self.lab.progress("Applying the output matrix", start := number * _ROWS, self.matrix.count)
            yield start, self.finish(normed @ block.T, slice(start, start + len(block)))

    def fit(self, last: Floats, real: Floats) -> bool:
        if not self.matrix.readable or any(len(v) != len(last) for v in (self.gain, self.shift) if v is not None):
            return False
        if self.matrix.width != len(last) or self.matrix.count != len(real):
            return False
        self.centred = self.header.get("attention.layer_norm_rms_epsilon") is None
        ours = np.concatenate([part[0] for _, part in self.logits(self.normed(last[None]))])
        kept = real > real.max() - 70  # the real ones are clipped below that
        if not self.cap and self.header.architecture.startswith("gemma"):  # without the key, llama.cpp may cap at 30
            capped = np.tanh(ours / 30) * 30
            if np.std((capped - real)[kept]) < np.std((ours - real)[kept]):
                self.cap, ours = 30, capped
        slope = float(np.polyfit(ours[kept], real[kept], 1)[0]) if np.isfinite(ours).all() and ours[kept].std() else 0
        self.scale = 1 if abs(slope - 1) < 0.1 else slope  # Granite, Cohere and others scale their logits
        return slope > 0 and float(np.corrcoef(ours[kept], real[kept])[0, 1]) > _AGREEMENT


def guesses(vocab: Vocab, ids: list[int], logprobs: list[float]) -> list[Guess]:
    found = zip(ids, np.exp(logprobs).tolist(), strict=True)
    return [Guess(at, vocab.piece(at), vocab.bytes_of(at).decode(errors="backslashreplace"), p) for at, p in found]


def from_logprobs(vocab: Vocab, logprobs: Floats, top: int, chosen: int | None = None) -> Prediction:
    ids = likeliest(logprobs[: vocab.size], top)
    rank = None if chosen is None else int((logprobs > logprobs[chosen]).sum()) + 1
    return Prediction(guesses(vocab, ids.tolist(), logprobs[ids].tolist()), rank)


def look(lab: Lab, settings: Settings, ids: list[int], chosen: list[int], top: int) -> list[list[Prediction]]:
    """By layer, at the last positions of `ids`: one for each token that was `chosen` there, or else just one."""
    count = max(1, len(chosen))
    captured, model = states.capture(lab, settings, ids, len(ids) - count), lab.model(settings)
    refusal = f"the lens cannot read this {model.header.architecture} model"
    if not np.isfinite(captured.logprobs).all():
        raise InputError(f"{refusal}: its logits are not finite; `tokenglass doctor` finds where that begins")
    if captured.layers is None:
        raise InputError(f"{refusal}: its graph does not give one row per token after each layer")
    if any(tensor.name.startswith("output.") for adapter, _ in model.adapters for tensor in adapter.tensors):
        raise InputError(f"{refusal}: its adapter changes the output matrix")
    if not (head := _Head(lab, settings)).fit(captured.layers[-1, -1], captured.logprobs[-1]):
        raise InputError(f"{refusal}: a norm and an output matrix after its last layer do not give its logits")

    normed, earlier = head.normed(captured.layers[:-1].reshape(-1, model.width)), model.layers - 1
    targets = (chosen or [0]) * earlier
    own = head.finish(np.einsum("ij,ij->i", normed, head.matrix.rows(targets)), targets) if earlier else np.zeros(0)
    total, above = np.full(len(normed), -np.inf, np.float32), np.zeros(len(normed), int)
    best, owners = np.zeros((len(normed), 0), np.float32), np.zeros((len(normed), 0), int)
    for start, logits in head.logits(normed) if earlier else ():
        peak, tokens = logits.max(axis=1), np.arange(start, start + logits.shape[1])
        total = np.logaddexp(total, peak + np.log(np.exp(logits - peak[:, None]).sum(axis=1)))
        above += ((logits > own[:, None]) & (tokens != np.array(targets)[:, None])).sum(axis=1)
        best, owners = np.hstack([best, logits]), np.hstack([owners, np.broadcast_to(tokens, logits.shape)])
        kept = np.argpartition(-best, min(top, best.shape[1]) - 1, axis=1)[:, :top]
        best, owners = np.take_along_axis(best, kept, 1), np.take_along_axis(owners, kept, 1)

    cells = []
    for row, order in enumerate(np.argsort(-best, axis=1)):
        found = guesses(model.vocab, owners[row, order].tolist(), (best[row, order] - total[row]).tolist())
        cells.append(Prediction(found, int(above[row]) + 1 if chosen else None))
    cells += [from_logprobs(model.vocab, row, top, *chosen[at : at + 1]) for at, row in enumerate(captured.logprobs)]
    return [cells[at : at + count] for at in range(0, len(cells), count)]
