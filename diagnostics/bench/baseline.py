"""Comparing rows with those of an earlier run, to find regressions."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from tokenglass.configs import MIB, InputError, read_text, size
from tokenglass.diagnostics.bench.row import VERSION

_LARGEST_FILE = 256 * MIB

# The share of a speed that may be lost.
_STEADY_MARGIN = 0.10
_FEW_SAMPLES_MARGIN = 0.15
_NOISY_MARGIN = 0.30
_BUSY_MARGIN = 0.40
_SAMPLES_TO_JUDGE_NOISE = 3
_BUSIER_CORES = 0.25  # the machine is busier if other processes use this many more cores
_NEGLIGIBLE_FIRST_TOKEN_MS = 5  # below this, neither the first token nor the prefill counts as slower

# Memory has regressed if it rose by both of these.
_MEMORY_RISE_SHARE = 0.10
_MEMORY_RISE_BYTES = 16 * MIB
_ALLOWED_DROP_IN_ANSWERS = 0.15  # of the expected answers; where they are sampled, rounding can flip a few
_ALLOWED_RISE_IN_FAILURES = 0.1  # of the requests, if some failed before


class BaselineRow(BaseModel):
    """The keys of a baseline's row that a comparison reads."""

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


class _Regression(NamedTuple):
    kind: Literal["slower", "memory", "failures", "expected", "garbage"]
    cause: str


class _Margin(NamedTuple):
    """The share of a speed that may be lost, and why it is that large."""

    share: float
    reason: str


@dataclass
class _Speed:
    """One figure in which more is faster, with its samples from both runs."""

    name: str
    baseline_mean: float
    before: list[float]
    now: list[float]
    is_latency: bool = False  # the samples are the inverse of a time, and a change is worded as one of that time
    is_negligible: bool = False  # what it times is too short for a change to matter

    @property
    def change(self) -> float:
        return statistics.fmean(self.now) / self.baseline_mean - 1

    def has_regressed(self, margin: _Margin) -> bool:
        """Noise only ever slows a sample, so even the best one must be below the baseline's mean by the margin."""
        return not self.is_negligible and max(self.now) < self.baseline_mean * (1 - margin.share)

    def describe_change(self) -> str:
        if self.is_latency:
            return f"{self.name} takes {1 / (1 + self.change):.1f} times as long"
        return f"{self.name} is {-self.change:.0%} lower"


def load(path: Path) -> list[BaselineRow]:
    """Read the rows that `bench -o json` or `-o jsonl` wrote."""
    text = read_text(path, _LARGEST_FILE).strip()
    refusal = f"{path} is not the output of `bench -o json` or `-o jsonl`"
    try:
        rows = _parse_json_or_lines(text)
        newer = [row["version"] for row in rows if row["version"] > VERSION]
        if newer:
            raise InputError(f"{path} has version {newer[0]} results; this Tokenglass reads up to {VERSION}")
        return TypeAdapter(list[BaselineRow]).validate_python(rows)
    except ValidationError as error:
        key = error.errors()[0]["loc"][-1]
        raise InputError(f"{refusal}: its {key} is missing or wrong") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(refusal) from None


def _parse_json_or_lines(text: str) -> Any:
    if text.startswith("["):
        return json.loads(text)
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def match(row: dict[str, Any], baseline: list[BaselineRow]) -> BaselineRow | None:
    """Find the baseline's row of the same test, with the same values of whatever either run swept.

    Other settings may differ on purpose.
    """
    settings = json.loads(json.dumps(row["settings"] | row["swept"]))  # tuples become lists, as in the baseline
    for earlier in baseline:
        earlier_settings = earlier.settings | earlier.swept
        swept = {*earlier.swept, *row["swept"]}
        if earlier.test == row["test"] and all(earlier_settings.get(name) == settings.get(name) for name in swept):
            return earlier
    return None


def judge(row: dict[str, Any], earlier: BaselineRow, given_margin: float | None = None) -> dict[str, Any]:
    """Compare a row with its baseline, and give its `baseline` object.

    `change` and `margin` are those of the first speed that both runs have, and `loss` is the worst change of any speed
    that regressed. `causes` has a sentence for each regression, and `regression` is the kind of the last.
    """
    comparison: dict[str, Any] = {"avg_ts": earlier.avg_ts, "change": None, "margin": None, "margin_reason": None}
    is_busier = (row["other_load"] or 0) > (earlier.other_load or 0) + _BUSIER_CORES
    regressions = []
    losses = []
    for speed in _speeds(row, earlier):
        if not speed.baseline_mean or not speed.now:
            continue
        margin = _margin(speed, given_margin, is_busier=is_busier)
        if comparison["margin"] is None:
            comparison["change"] = round(speed.change, 4)
            comparison["margin"] = round(margin.share, 4)
            comparison["margin_reason"] = margin.reason
        if speed.has_regressed(margin):
            cause = f"{speed.describe_change()} (margin {margin.share:.0%}: {margin.reason})"
            regressions.append(_Regression("slower", cause))
            losses.append(speed.change)
    regressions += _lasting_regressions(row, earlier)

    comparison["loss"] = min(losses, default=None)
    comparison["regression"] = regressions[-1].kind if regressions else None
    comparison["causes"] = [regression.cause for regression in regressions]
    return comparison


def faults(row: dict[str, Any], require_expected: bool) -> list[str]:
    """Say what makes a row fail, with or without a baseline."""
    comparison = row.get("baseline")
    causes = list(comparison["causes"]) if comparison else []
    if require_expected and row["missed"]:
        causes.append(f"{row['expected']['met']} of {row['expected']['total']} expected answers came")
    if row.get("failed") and not comparison:
        causes.append(f"{row['failed']} of {row['failed'] + row['completed']} requests failed")
    if row.get("crosstalk"):
        causes.append("one client's text reached another")
    return causes


def _speeds(row: dict[str, Any], earlier: BaselineRow) -> Iterator[_Speed]:
    """The row's own speed and, for a scenario or a load, also its prefill and its first token.

    A `tg` row's prompt is one token, and a `pp` row's first token is its prefill, so those have only the one figure.
    """
    yield _Speed("speed", earlier.avg_ts or 0, before=earlier.samples_ts, now=row["samples_ts"])
    if "samples" not in row:
        return
    is_pp_or_tg = bool(row["n_prompt"]) != bool(row["n_gen"])
    if is_pp_or_tg:
        return
    first_token_ms = row["samples"]["ttft"]
    is_negligible = _all_positive(first_token_ms) and _mean_or_zero(first_token_ms) < _NEGLIGIBLE_FIRST_TOKEN_MS

    prefill_before = earlier.samples.get("prefill", [])
    prefill_now = row["samples"]["prefill"]
    yield _Speed("prefill", _mean_or_zero(prefill_before), prefill_before, prefill_now, is_negligible=is_negligible)

    sample_count_before = len(earlier.samples_ts) or len(prefill_before)
    sample_count_now = len(row["samples_ts"]) or len(prefill_now)
    before = _first_token_rates(earlier.samples.get("ttft", []), sample_count_before)
    now = _first_token_rates(first_token_ms, sample_count_now)
    yield _Speed("first token", _mean_or_zero(before), before, now, is_latency=True, is_negligible=is_negligible)


def _first_token_rates(times_ms: list[float], sample_count: int) -> list[float]:
    """Turn first-token times, of which a sample has one for each turn or request, into one rate for each sample."""
    per_sample = len(times_ms) // max(1, sample_count)
    if not per_sample or not _all_positive(times_ms):
        return []
    starts = range(0, len(times_ms), per_sample)
    return [1000 / statistics.fmean(times_ms[start : start + per_sample]) for start in starts]


def _mean_or_zero(values: list[float]) -> float:
    return statistics.fmean(values) if values else 0


def _all_positive(values: list[float]) -> bool:
    return bool(values) and min(values) > 0


def _margin(speed: _Speed, given: float | None, *, is_busier: bool) -> _Margin:
    """Choose how much of a speed may be lost. Unless it is given, that depends on how noisy the samples are."""
    if given is not None:
        return _Margin(given, "given by --margin")
    if is_busier:
        return _Margin(_BUSY_MARGIN, "the machine is busier than it was")
    if len(speed.before) < 2:
        return _Margin(_NOISY_MARGIN, "the baseline has one sample, too few to judge the noise")

    if min(len(speed.before), len(speed.now)) < _SAMPLES_TO_JUDGE_NOISE:
        least = _Margin(_FEW_SAMPLES_MARGIN, "steady, but too few samples to judge the noise")
    else:
        least = _Margin(_STEADY_MARGIN, "the least, for steady samples")
    twice_the_spread = 2 * max(_relative_spread(speed.before), _relative_spread(speed.now))
    if twice_the_spread <= least.share:
        return least
    if twice_the_spread > _NOISY_MARGIN:
        return _Margin(_NOISY_MARGIN, "twice the spread of the samples, capped")
    return _Margin(twice_the_spread, "twice the spread of the samples")


def _relative_spread(samples: list[float]) -> float:
    """The standard deviation over the mean, or 0 where the samples have none."""
    if len(samples) < 2 or not _all_positive(samples):
        return 0
    return statistics.stdev(samples) / statistics.fmean(samples)


def _lasting_regressions(row: dict[str, Any], earlier: BaselineRow) -> Iterator[_Regression]:
    """The regressions that measuring again would not change."""
    memory_before = earlier.peak_memory_bytes
    memory_now = row.get("peak_memory_bytes")
    if memory_before and memory_now:
        allowed_rise = max(_MEMORY_RISE_SHARE * memory_before, _MEMORY_RISE_BYTES)
        if memory_now - memory_before > allowed_rise:
            yield _Regression("memory", f"memory rose from {size(memory_before)} to {size(memory_now)}")
    if _more_requests_fail(row, earlier):
        yield _Regression("failures", f"{row['failed']} requests failed, and {earlier.failed} did before")
    if earlier.expected and _fewer_answers_come(row, earlier):
        before = f"{earlier.expected.get('met')} of {earlier.expected['total']}"
        now = f"{row['expected']['met']} of {row['expected']['total']}"
        yield _Regression("expected", f"expected answers fell from {before} to {now}")
    if row["garbage"] and not earlier.garbage:
        yield _Regression("garbage", "the replies are broken, and were not before")


def _more_requests_fail(row: dict[str, Any], earlier: BaselineRow) -> bool:
    """Whether requests fail where none did, or a clearly larger share of them."""
    failed = row.get("failed")
    if not failed:
        return False
    if not earlier.failed:
        return True
    share_before = earlier.failed / (earlier.failed + earlier.completed)
    share_now: float = failed / (failed + row["completed"])
    return share_now > share_before + _ALLOWED_RISE_IN_FAILURES


def _fewer_answers_come(row: dict[str, Any], earlier: BaselineRow) -> bool:
    """Whether the share of expected answers fell clearly, or fell at all with a turn lost entirely."""
    before = earlier.expected
    now = row.get("expected")
    if not before or not now or not before.get("total"):
        return False
    drop = before.get("met", 0) / before["total"] - now["met"] / now["total"]
    return drop > _ALLOWED_DROP_IN_ANSWERS or (drop > 0 and _has_lost_a_turn(row, earlier))


def _has_lost_a_turn(row: dict[str, Any], earlier: BaselineRow) -> bool:
    """Whether a turn that the baseline never missed is missed in every sample."""
    if earlier.missed is None:  # that baseline does not say which turns it missed
        return False
    missed_before = [miss.get("turn") for miss in earlier.missed]
    sample_count = max(len(row["samples_ts"]), len(row["samples"]["prefill"]), 1)
    return any(miss["turn"] not in missed_before and miss["times"] >= sample_count for miss in row.get("missed", ()))
