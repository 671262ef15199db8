"""Comparing rows with an earlier run."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from tokenglass.configs import MIB, InputError, read_text, size
from tokenglass.diagnostics.bench.row import VERSION

_LEAST_MARGIN, _FEW_MARGIN, _MOST_MARGIN, _BUSY_MARGIN = 0.10, 0.15, 0.30, 0.40
_MEMORY_SHARE, _MEMORY_BYTES = 0.10, 16 * MIB  # both must be passed
_FIRST_TOKEN_MS = 5
_EXPECTED = 0.15  # of the answers; where they are drawn, rounding can flip a few
_FAILED = 0.1  # of the requests, where some failed before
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
    samples: dict[str, list[FiniteFloat]] = {}
    peak_memory_bytes: int | None = None
    expected: dict[Literal["met", "total"], int] | None = None
    missed: list[dict[str, Any]] | None = None
    failed: NonNegativeInt = 0
    completed: NonNegativeInt = 0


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


def _margin(before: list[float], now: list[float], busier: bool, given: float | None) -> tuple[float, str]:
    spreads = [statistics.stdev(each) / statistics.fmean(each) for each in (before, now) if each[1:] and min(each) > 0]
    few = min(len(before), len(now)) < 3
    if given is not None:
        return given, "given by --margin"
    if busier:
        return _BUSY_MARGIN, "the machine is busier than it was"
    if not before[1:]:
        return _MOST_MARGIN, "the baseline has one sample, too few to judge the noise"
    wanted, least = 2 * max(spreads, default=0), _FEW_MARGIN if few else _LEAST_MARGIN
    if wanted <= least:
        return least, "steady, but too few samples to judge the noise" if few else "the least, for steady samples"
    return min(wanted, _MOST_MARGIN), f"twice the spread of the samples{', capped' * (wanted > _MOST_MARGIN)}"


def _per_sample(times: list[float], samples: int) -> list[float]:
    """The rate of first tokens in each sample, which has one for each of its turns or requests."""
    size = len(times) // max(1, samples)
    return (
        [1000 / statistics.fmean(times[at : at + size]) for at in range(0, len(times), size)]
        if size and min(times) > 0
        else []
    )


def _speeds(row: dict[str, Any], earlier: Earlier) -> Iterator[tuple[str, list[float], list[float]]]:
    """A `tg` row's prompt is one token, and a `pp` row's first token is its prefill, so those have one figure."""
    yield "speed", earlier.samples_ts, row["samples_ts"]
    if "samples" in row and bool(row["n_prompt"]) == bool(row["n_gen"]):
        now, before = row["samples"], earlier.samples
        yield "prefill", before.get("prefill", []), now["prefill"]
        counts = (
            len(earlier.samples_ts) or len(before.get("prefill", [])),
            len(row["samples_ts"]) or len(now["prefill"]),
        )
        yield "first token", _per_sample(before.get("ttft", []), counts[0]), _per_sample(now["ttft"], counts[1])


def judge(row: dict[str, Any], earlier: Earlier, margin: float | None = None) -> dict[str, Any]:
    """Noise only ever slows a sample, so a speed has regressed when even its best sample is below the baseline's mean
    by more than the margin. `causes` has a sentence for each regression, and `regression` the kind of the last."""
    found: dict[str, Any] = {
        "avg_ts": earlier.avg_ts,
        "change": None,
        "margin": None,
        "margin_reason": None,
        "loss": None,
    }
    causes, busier = list[tuple[str, str]](), (row["other_load"] or 0) > (earlier.other_load or 0) + _BUSIER
    for name, before, now in _speeds(row, earlier):
        mean = earlier.avg_ts if name == "speed" else statistics.fmean(before or [0])
        if not mean or not now:
            continue
        (allowed, reason), change = _margin(before, now, busier, margin), statistics.fmean(now) / mean - 1
        if name == "speed" or found["margin"] is None:
            found |= {"change": round(change, 4), "margin": round(allowed, 4), "margin_reason": reason}
        slight = name != "speed" and max(_per_sample(row["samples"]["ttft"], 1), default=0) > 1000 / _FIRST_TOKEN_MS
        if max(now) < mean * (1 - allowed) and not slight:
            what = f"takes {1 / (1 + change):.1f} times as long" if name == "first token" else f"is {-change:.0%} lower"
            causes.append(("slower", f"{name} {what} (margin {allowed:.0%}: {reason})"))
            found["loss"] = min(found["loss"] or 0, change)
    causes += _others(row, earlier)
    return found | {"regression": causes[-1][0] if causes else None, "causes": [text for _, text in causes]}


def _others(row: dict[str, Any], earlier: Earlier) -> Iterator[tuple[str, str]]:
    """What measuring again would not change."""
    before, now = earlier.peak_memory_bytes, row.get("peak_memory_bytes")
    if before and now and now - before > max(_MEMORY_SHARE * before, _MEMORY_BYTES):
        yield "memory", f"memory rose from {size(before)} to {size(now)}"
    if failed := row.get("failed"):
        allowed = earlier.failed and earlier.failed / (earlier.failed + earlier.completed) + _FAILED
        if failed / (failed + row["completed"]) > allowed:
            yield "failures", f"{failed} requests failed, and {earlier.failed} did before"
    if (old := earlier.expected) and (new := row.get("expected")) and old.get("total"):
        known = [miss.get("turn") for miss in earlier.missed] if earlier.missed is not None else None
        always = max(len(row["samples_ts"]), len(row["samples"]["prefill"]), 1)
        lost = known is not None and any(m["turn"] not in known and m["times"] >= always for m in row.get("missed", ()))
        drop = old.get("met", 0) / old["total"] - new["met"] / new["total"]
        if drop > _EXPECTED or (lost and drop > 0):
            yield (
                "expected",
                f"expected answers fell from {old.get('met')} of {old['total']} to {new['met']} of {new['total']}",
            )
    if row["garbage"] and not earlier.garbage:
        yield "garbage", "the replies are broken, and were not before"


def faults(row: dict[str, Any], require_expected: bool) -> list[str]:
    """What makes a row fail, with or without a baseline."""
    found = list((row.get("baseline") or {}).get("causes", ()))
    if require_expected and row["missed"]:
        found.append("{met} of {total} expected answers came".format(**row["expected"]))
    if row.get("failed") and not row.get("baseline"):
        found.append(f"{row['failed']} of {row['failed'] + row['completed']} requests failed")
    return found + ["one client's text reached another"] * bool(row.get("crosstalk"))
