"""Capturing the whole residual stream after every layer, for the lens and for a comparison with the original."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare import forcing
from tokenglass.engine import tiles
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats


class States(NamedTuple):
    """What the model computed for some tokens."""

    layers: Floats | None  # by layer and position; None if the graph does not give one row per token after each layer
    logprobs: Floats  # by position


def capture(lab: Lab, settings: Settings, ids: list[int], *, first: int = 0, scored: int | None = None) -> States:
    """Run `ids` on a new context, and keep each layer's output from position `first` on.

    The log-probabilities are kept for the same positions, or for only the last `scored` of them.
    """
    read_from = tiles.whole_tiles_length(ids, first)  # a call cannot begin inside an image's tile
    first_scored = len(ids) - scored if scored else first
    outputs_by_node: dict[str, list[Floats]] = defaultdict(list)
    logprobs = []
    with lab.sequence(settings, read_graph=True) as sequence:
        nodes = [f"l_out-{layer}" for layer in range(sequence.model.layers)]
        width = sequence.model.width
        for start, end in tiles.spans(ids, sequence.batch, end=read_from):
            lab.progress("Reading the prompt", start, len(ids))
            sequence.decode(ids[start:end], 0)
        sequence.subscribe(nodes, lambda node, values: outputs_by_node[node].append(values))
        for step in forcing.steps(ids, sequence.most_outputs, start=read_from):
            lab.progress("Reading the layers", step.start, len(ids))
            for position, row in forcing.run(sequence, [step]):
                if position >= first_scored:
                    logprobs.append(row)

    positions = len(ids) - first
    layers = [np.concatenate(outputs_by_node[node]) for node in nodes if node in outputs_by_node]
    if read_from < first:
        layers = [layer[-positions:] for layer in layers]
    complete = len(layers) == len(nodes) and all(layer.shape == (positions, width) for layer in layers)
    return States(np.stack(layers) if complete else None, np.stack(logprobs))
