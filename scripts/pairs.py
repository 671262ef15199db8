"""What the speed scripts share: interleaved pairs, a line of Markdown for their ratio, and their set-up."""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tokenglass.engine.models.sources.stores import STARTER

TOKENGLASS = str(Path(sys.executable).with_name("tokenglass"))
TABLE_HEAD = "| Work | Median ratio | Quartiles | Medians | Pairs |\n|---|--:|--:|--:|--:|"


def interleaved(count, measure, reference):
    """Returns `count` pairs of (measure(n), reference(n)). Each side goes first in half of the pairs."""
    pairs = []
    for number in range(count):
        if number % 2:
            measured = measure(number)
            against = reference(number)
        else:
            against = reference(number)
            measured = measure(number)
        pairs.append((measured, against))
    return pairs


def _three_digits(value):
    """Rounds to three significant digits, and writes 1,230 where the format `.3g` alone writes 1.23e+03."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}"


def report(name, pairs, unit="tokens/s"):
    """Prints a row under TABLE_HEAD for pairs of (measured, against)."""
    ratios = [measured / against for measured, against in pairs]
    low, median, high = np.percentile(ratios, [25, 50, 75])
    measured_median = statistics.median(measured for measured, _ in pairs)
    against_median = statistics.median(against for _, against in pairs)
    medians = f"{_three_digits(measured_median)} against {_three_digits(against_median)} {unit}"
    print(f"| {name} | {median:.2f} | {low:.2f} to {high:.2f} | {medians} | {len(pairs)} |", flush=True)


def parts_parser(description, parts):
    """Makes the parser of a script that takes a model and the names of the parts to run."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("-m", "--model", default=STARTER)
    return parser


@contextmanager
def temporary_home():
    """Points TOKENGLASS_HOME at a new folder, so that a script leaves the user's traces and conversations alone."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOKENGLASS_HOME"] = folder
        yield Path(folder)
