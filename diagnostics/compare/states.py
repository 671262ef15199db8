"""The residual stream after every layer, whole, for the lens and for the original."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare import forcing
from tokenglass.engine import tiles
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats


class States(NamedTuple):
    layers: Floats | None  # by layer and position; None if the graph does not give one row per token after each layer
    logprobs: Floats  # by position


def capture(lab: Lab, settings: Settings, ids: list[int], first: int = 0, scored: int = 0) -> States:
    """The layers from position `first` on, and the log-probabilities of the last `scored` of those (0: all)."""
    seen, rows = defaultdict[str, list[Floats]](list), list[Floats]()
    begin = tiles.outside(ids, first)
    with lab.sequence(settings, read_graph=True) as sequence:
        names, width = [f"l_out-{layer}" for layer in range(sequence.model.layers)], sequence.model.width
        for start, end in tiles.spans(ids, sequence.batch, 0, begin):
            lab.progress("Reading the prompt", start, len(ids))
            sequence.decode(ids[start:end], 0)
        sequence.subscribe(names, lambda name, values: seen[name].append(values))
        for step in forcing.steps(ids, sequence.most_outputs, begin):
            lab.progress("Reading the layers", step.start, len(ids))
            rows += [row for at, row in forcing.run(sequence, [step]) if at >= (len(ids) - scored if scored else first)]
    found = [np.concatenate(seen[name])[first - len(ids) if begin < first else 0 :] for name in names if name in seen]
    whole = len(found) == len(names) and all(each.shape == (len(ids) - first, width) for each in found)
    return States(np.stack(found) if whole else None, np.stack(rows))
