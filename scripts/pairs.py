"""What the speed scripts share: interleaved pairs, and a line of Markdown for their ratio."""

import statistics

import numpy as np

HEAD = "| Work | Median ratio | Quartiles | Medians | Pairs |\n|---|--:|--:|--:|--:|"


def report(name, pairs, unit="tokens/s"):
    """`pairs` are (measured, against)."""
    low, median, high = np.percentile([a / b for a, b in pairs], [25, 50, 75])
    sides = " against ".join(f"{float(f'{statistics.median(side):.3g}'):,g}" for side in zip(*pairs, strict=True))
    print(f"| {name} | {median:.2f} | {low:.2f} to {high:.2f} | {sides} {unit} | {len(pairs)} |", flush=True)


def interleaved(count, first, second):
    """Each side goes first in half of the pairs."""
    return [(first(n), second(n)) if n % 2 else (second(n), first(n))[::-1] for n in range(count)]
