"""What a file loses against a reference on a text, by llama-perplexity's method. It runs in the worker.

The text is cut into windows, and the second half of each is scored, so every scored token has some context.
"""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.engine.events import Loaded, Notice, Step
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.convert import steps, upstream
from tokenglass.engine.models.sources import original
from tokenglass.engine.models.sources.naming import known_name
from tokenglass.engine.system.machine import usable_cores
from tokenglass.engine.worker.lab import Lab, Vocab
from tokenglass.engine.worker.sequence import Floats

WINDOW = 512  # unless -c is given
STORED = np.float16  # the rounding of a log-probability adds about 1e-7 to a KL


def _windows(vocab: Vocab, text: str, size: int, most: int | None) -> tuple[list[list[int]], int]:
    """And the number of tokens that are left over."""
    tokens = vocab.encode(text, add_special=True)
    if (size := min(size, len(tokens))) < 8:
        raise InputError("the text needs at least 8 tokens")
    found = [tokens[at : at + size] for at in range(0, len(tokens) - size + 1, size)][:most]
    return [[vocab.bos, *each[1:]] if vocab.add_bos else each for each in found], len(tokens) - size * len(found)


def _rows(lab: Lab, settings: Settings, windows: list[list[int]], label: str) -> Iterator[Floats]:
    with lab.sequence(settings.changed(context=len(windows[0]))) as sequence:
        for done, ids in enumerate(windows):
            lab.progress(label, done, len(windows))
            plan = [
                Step(0, ids[: len(ids) // 2], 0),
                *forcing.steps(ids, sequence.most_outputs, len(ids) // 2, len(ids) - 1),
            ]
            yield from (row for _, row in forcing.run(sequence, plan))


def _checkpoint(lab: Lab, spec: str) -> Path | None:
    with suppress(InputError):
        return original.fetch(spec, lab.progress)
    return None


def score_reference(lab: Lab, spec: str, model: Settings, text: str, most: int | None, store: Path) -> dict[str, Any]:
    """Writes its log-probabilities to `store`. A checkpoint is given the tokens of `model`."""
    folder, plain = (
        _checkpoint(lab, spec),
        Settings(threads=model.threads, device=model.device, gpu_layers=model.gpu_layers),
    )
    if folder and not upstream.installed():
        lab.emit(Notice(f"Without the `original` extra, {spec} is scored as an F32 GGUF and not under transformers."))
        folder, spec = None, f"{spec}:f32"
    with lab.vocabulary(model if folder else plain.changed(model=spec)) as vocab:
        windows, left = _windows(vocab, text, model.context or WINDOW, most)
        spelling = vocab.size, [vocab.bytes_of(token) for token in windows[0]]
    lab.emit(
        Notice(
            f"Windows: {len(windows)}, of {len(windows[0])} tokens; the second half is scored. {left:,} are left over."
        )
    )
    if folder:
        task = {"original": str(folder), "trusted": checkpoint.trusted(), "windows": windows, "store": str(store)}
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "task.json").write_text(json.dumps(task | {"threads": model.threads or usable_cores()}))
            offline = {} if checkpoint.trusted() else {"HF_HUB_OFFLINE": "1"}
            steps.run(
                "Scoring the original",
                lab.progress,
                "script",
                Path(forcing.__file__).with_name("forward.py"),
                scratch,
                environment=offline,
            )
        name = f"{Path(spec).name} (transformers)"
    else:
        with store.open("wb") as file:
            file.writelines(
                row.astype(STORED).tobytes()
                for row in _rows(lab, plain.changed(model=spec), windows, "Scoring the reference")
            )
        header = lab.header(plain.changed(model=spec))
        name = Loaded(known_name(spec, header), "", quantisation=header.quantisation).label
    return {"name": name, "windows": windows, "spelling": spelling, "store": store}


def against(lab: Lab, settings: Settings, reference: dict[str, Any]) -> dict[str, Any]:
    """The keys that a row gains. An error is the standard error over tokens."""
    windows, (size, pieces), vocab = reference["windows"], reference["spelling"], lab.model(settings).vocab
    if vocab.size != size or [vocab.bytes_of(token) for token in windows[0]] != pieces:
        raise InputError(f"its vocabulary is not that of {reference['name']}, so the two cannot be compared")
    targets, found = [token for ids in windows for token in ids[len(ids) // 2 + 1 :]], []
    width = reference["store"].stat().st_size // len(targets)
    with reference["store"].open("rb") as file:
        for row, target in zip(_rows(lab, settings, windows, "Comparing with the reference"), targets, strict=False):
            base = np.frombuffer(file.read(width), STORED).astype(np.float32)[:size]  # either side may be padded
            found.append(
                (
                    forcing.kl_terms(base, row[: len(base)]),
                    base[row[: len(base)].argmax()] == base.max(),
                    -row[target],
                    -base[target],
                )
            )
    kl, same, ours, theirs = np.array(found, np.float64).T
    figures = {"kl": kl.mean(), "kl_error": kl.std(ddof=1) / math.sqrt(len(kl)), "kl_p99": np.percentile(kl, 99)}
    exact = {
        "same_top_token": same.mean(),
        "perplexity": np.exp(ours.mean()),
        "reference_perplexity": np.exp(theirs.mean()),
    }
    rounded = {key: figure(value) for key, value in figures.items()} | {
        key: round(float(v), 4) if math.isfinite(v) else None for key, v in exact.items()
    }
    return rounded | {"kl_reference": reference["name"], "kl_tokens": len(kl)}
