"""Comparing rows with an earlier run."""

import json
import statistics
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, TypeAdapter, ValidationError

from tokenglass.configs import MIB, InputError, read_text
from tokenglass.diagnostics.bench.row import VERSION

_LEAST_MARGIN, _MOST_MARGIN, _BUSY_MARGIN = 0.10, 0.30, 0.40
_BUSIER = 0.25  # cores


class Earlier(BaseModel):
    version: int
    test: str
    avg_ts: FiniteFloat | None
    samples_ts: list[FiniteFloat]
    swept: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    garbage: bool = False
    other_load: FiniteFloat | None = None


def load(path: Path) -> list[Earlier]:
    """The output of `-o json` or `-o jsonl`."""
    text = read_text(path, 256 * MIB).strip()
    try:
        lines = filter(str.strip, text.split("\n"))
        rows = json.loads(text) if text.startswith("[") else [json.loads(line) for line in lines]
        if newer := [row["version"] for row in rows if row["version"] > VERSION]:
            raise InputError(f"{path} has version {newer[0]} results; this Tokenglass reads up to {VERSION}")
        return TypeAdapter(list[Earlier]).validate_python(rows)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"its {error.errors()[0]['loc'][-1]} is missing or wrong" if isinstance(error, ValidationError) else ""
        raise InputError(f"{path} is not the output of `bench -o json` or `-o jsonl`{cause and ': '}{cause}") from None


def match(row: dict[str, Any], baseline: list[Earlier]) -> Earlier | None:
    """The same test with the same values of whatever either run swept. Other settings may differ on purpose."""
    for earlier in baseline:
        before = earlier.settings | earlier.swept
        now = json.loads(json.dumps(row["settings"] | row["swept"]))
        if earlier.test == row["test"] and all(before.get(n) == now.get(n) for n in {*earlier.swept, *row["swept"]}):
            return earlier
    return None


def _variation(samples: list[float]) -> float:
    return statistics.stdev(samples) / statistics.fmean(samples) if len(samples) > 2 and min(samples) > 0 else 1.0


def judge(row: dict[str, Any], earlier: Earlier) -> dict[str, Any]:
    """Noise only ever slows a sample, so a row has regressed when even its best is below the baseline's mean by more
    than the margin: twice the larger run's relative spread, within bounds, and wider on a busier machine."""
    if not earlier.avg_ts or not row["samples_ts"]:
        return {"avg_ts": earlier.avg_ts, "change": None, "margin": None, "regression": None}
    margin = 2 * max(_variation(earlier.samples_ts), _variation(row["samples_ts"]))
    margin = min(max(margin, _LEAST_MARGIN), _MOST_MARGIN)
    if (row["other_load"] or 0) > (earlier.other_load or 0) + _BUSIER:
        margin = _BUSY_MARGIN
    regression = "slower" if max(row["samples_ts"]) < earlier.avg_ts * (1 - margin) else None
    if row["garbage"] and not earlier.garbage:
        regression = "garbage"
    change = row["avg_ts"] / earlier.avg_ts - 1
    return {"avg_ts": earlier.avg_ts, "change": round(change, 4), "margin": round(margin, 4), "regression": regression}
