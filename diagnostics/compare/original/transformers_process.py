"""Running `transformers_pass.py` in a process of its own, so that the worker never imports torch.

The two share a temporary folder. The task goes there as task.json, and arrays go both ways as .npy files.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare.original.rounding import Rounding
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.convert import steps
from tokenglass.engine.system.machine import usable_cores
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats

_SCRIPT = Path(__file__).with_name("transformers_pass.py")


class PassTask(NamedTuple):
    """What `run_passes` is to compute."""

    ids: list[int]
    layers: int  # of the GGUF, by which the model's own stack of layers is recognised
    scored: int  # the last positions, whose log-probabilities are wanted
    architecture: str  # of the GGUF
    roundings: dict[str, Rounding]  # by the name of the GGUF's tensor
    lens: bool


class TransformersPass(NamedTuple):
    """One forward pass of the original, both by itself and with each layer fed what llama.cpp fed it."""

    logprobs: Floats  # by position, from the model by itself
    fed_logprobs: Floats  # by position, from the output head fed llama.cpp's last layer
    fed_states: Floats  # the input of the first layer, then the output of each fed layer; by position


class Passes(NamedTuple):
    exact: TransformersPass
    rounded: TransformersPass  # with weights and activations rounded as the GGUF's types round them
    lens_logprobs: Floats | None  # by layer, at the last position; None unless the task asked for the lens


def run_passes(lab: Lab, settings: Settings, folder: Path, task: PassTask, layer_outputs: Floats | None) -> Passes:
    """Run the checkpoint in `folder` exactly, and again with rounding. `layer_outputs` are llama.cpp's, to feed in."""
    with _exchange_folder(settings, folder, {"kind": "passes", **task._asdict()}) as exchange:
        if layer_outputs is not None:
            np.save(exchange / "layer-outputs.npy", layer_outputs)
        _launch(lab, "Running the original under transformers", exchange)
        lens_logprobs = np.load(exchange / "lens.npy") if task.lens else None
        return Passes(_read_pass(exchange, "exact"), _read_pass(exchange, "rounded"), lens_logprobs)


def score_windows(lab: Lab, settings: Settings, folder: Path, windows: list[list[int]], store: Path) -> None:
    """Write the checkpoint's log-probabilities for the second half of each window to `store`, as rows of float16."""
    with _exchange_folder(settings, folder, {"kind": "windows", "windows": windows, "store": str(store)}) as exchange:
        _launch(lab, "Scoring the original", exchange)


@contextmanager
def _exchange_folder(settings: Settings, checkpoint_folder: Path, task: dict[str, Any]) -> Iterator[Path]:
    """Make a temporary folder that holds the task, with the keys that every task has."""
    common = {
        "checkpoint": str(checkpoint_folder),
        "trusted": checkpoint.trusted(),
        "threads": settings.threads or usable_cores(),
    }
    with tempfile.TemporaryDirectory() as name:
        exchange = Path(name)
        (exchange / "task.json").write_text(json.dumps(common | task))
        yield exchange


def _launch(lab: Lab, label: str, exchange: Path) -> None:
    """Run the script to its end. It may reach the hub only if the user trusts a checkpoint's own code."""
    environment = {} if checkpoint.trusted() else {"HF_HUB_OFFLINE": "1"}
    steps.run(label, lab.progress, "script", _SCRIPT, exchange, environment=environment)


def _read_pass(exchange: Path, name: str) -> TransformersPass:
    logprobs, fed_logprobs = np.load(exchange / f"{name}-logprobs.npy")
    return TransformersPass(logprobs, fed_logprobs, fed_states=np.load(exchange / f"{name}-states.npy"))
