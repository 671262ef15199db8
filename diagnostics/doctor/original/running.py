"""The GGUF on llama.cpp against the original on transformers: the same ids, then the logits and each layer."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare import forcing, states
from tokenglass.diagnostics.compare.divergence import Divergence, figure
from tokenglass.diagnostics.compare.reference import ORIGINAL
from tokenglass.diagnostics.doctor.original.source import Original
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.convert import steps, upstream
from tokenglass.engine.models.gguf.header import Tensor
from tokenglass.engine.system.machine import usable_cores
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats

MOST_TOKENS, _SCORED, _WINDOW = 1024, 256, 16
_TIMES, _LEAST = 3.0, 0.02  # a layer departs beyond so many times what rounding explains, plus this share of its update
_KL_TIMES, _KL_LEAST = 3.0, 0.01
INSTALL = "needs the `original` extra: pip install '.[original]' in Tokenglass's folder"


@dataclass
class Comparison:
    divergence: Divergence
    expected_kl: float  # what the same rounding costs under transformers
    errors: list[float]  # of each layer's update when both sides get the same input, in its worst stretch of positions
    expected: list[float]
    layer: int | None  # the first that departs; the number of layers if it is the output head
    position: int | None
    lens: Floats | None

    @property
    def diverges(self) -> bool:
        return not self.divergence.mean <= _KL_TIMES * self.expected_kl + _KL_LEAST

    def evidence(self) -> dict[str, Any]:
        return self.divergence.evidence() | {
            "expected_kl": figure(self.expected_kl),
            "last_position": max(self.divergence.kl),
        }


def _format(tensor: Tensor) -> tuple[float, int]:
    """The levels of a plain quantiser with as many bits, and the block in which llama.cpp rounds the activations."""
    bits = math.floor(8 * tensor.nbytes / math.prod(tensor.shape) - 0.2)
    wide = tensor.type.endswith("_K") or (tensor.type.startswith(("IQ", "TQ")) and tensor.type != "IQ4_NL")
    return {"F32": (0, 0), "F16": (0, 0), "BF16": (255, 0)}.get(tensor.type) or (
        max(1, 2 ** (bits - 1) - 0.5),
        256 if wide else 32,
    )


def _kl(first: Floats, second: Floats) -> list[float]:
    size = min(first.shape[1], second.shape[1])  # either side may pad its vocabulary
    return [forcing.kl_terms(a[:size], b[:size]) for a, b in zip(first, second, strict=True)]


def _stretches(values: Any) -> Any:
    """Means over neighbouring positions: one token can be touchy, and a fault may begin late."""
    return np.array([part.mean() for part in np.array_split(values, max(1, len(values) // _WINDOW))])


def _layers(ours: Floats, exact: Floats, rough: Floats) -> tuple[list[float], list[float], int | None, int | None]:
    """`exact` and `rough` start with the input of the first layer."""
    errors, expected, first, position = [], [], None, None
    for layer, output in enumerate(ours):
        theirs = exact[layer + 1]
        update = np.maximum(np.linalg.norm(theirs - (ours[layer - 1] if layer else exact[0]), axis=1), 1e-9)
        each, due = (
            np.nan_to_num(np.linalg.norm(side - theirs, axis=1) / update, nan=1e9, posinf=1e9)
            for side in (output, rough[layer + 1])
        )
        seen, explained = _stretches(each), np.maximum(_stretches(due), np.median(due))
        worst = int((seen / (_TIMES * explained + _LEAST)).argmax())
        errors.append(float(seen[worst]))
        expected.append(float(explained[worst]))
        if first is None and errors[-1] > _TIMES * expected[-1] + _LEAST:
            first, position = layer, int((each > _TIMES * np.maximum(due, np.median(due)) + _LEAST).argmax())
    return errors, expected, first, position


def compare(lab: Lab, settings: Settings, original: Original, ids: list[int], lens: bool = False) -> Comparison:
    if not upstream.installed():
        raise InputError(f"running the original {INSTALL}")
    ours, layers = states.capture(lab, settings, ids, scored=_SCORED), lab.model(settings).layers
    formats = {pair.name: _format(pair.tensor) for pair in reversed(original.pairs)}
    usual = mode(_format(tensor) for tensor in original.header.tensors if len(tensor.shape) > 1)
    task = {
        "original": str(original.folder),
        "trusted": checkpoint.trusted(),
        "ids": ids,
        "layers": layers,
        "lens": lens,
    }
    task |= {
        "kept": len(ours.logprobs),
        "formats": formats,
        "usual": usual,
        "threads": settings.threads or usable_cores(),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "task.json").write_text(json.dumps(task))
        if ours.layers is not None:
            np.save(folder / "fed.npy", ours.layers)
        lab.close()  # so that the two models need not fit in memory together
        script, offline = (
            Path(states.__file__).with_name("forward.py"),
            {} if checkpoint.trusted() else {"HF_HUB_OFFLINE": "1"},
        )
        steps.run(
            "Running the original under transformers", lab.progress, "script", script, folder, environment=offline
        )
        found = {file.stem: np.load(file) for file in folder.glob("*.npy") if file.stem != "fed"}

    exact, rough, start = found["exact-logprobs"], found["rough-logprobs"], len(ids) - len(ours.logprobs)
    same = (exact[0].argmax(axis=1) == ours.logprobs.argmax(axis=1)).tolist()
    divergence = Divergence(
        ORIGINAL.name, dict(enumerate(_kl(exact[0], ours.logprobs), start)), dict(enumerate(same, start))
    )
    result = Comparison(divergence, float(np.mean(_kl(exact[0], rough[0]))), [], [], None, None, found.get("lens"))
    if ours.layers is not None and ours.layers.shape[1:] == found["exact-states"].shape[1:]:
        result.errors, result.expected, result.layer, result.position = _layers(
            ours.layers, found["exact-states"], found["rough-states"]
        )
        head, due = (float(np.mean(_kl(exact[1], side))) for side in (ours.logprobs, rough[1]))
        if result.layer is None and not head <= _TIMES**2 * due + _KL_LEAST / 2:  # KL goes with the square of an error
            result.layer = layers
    return result
