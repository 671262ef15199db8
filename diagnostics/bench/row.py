"""One configuration's samples of one test, and the JSON object that they become. docs/formats.md lists its keys."""

import platform
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import psutil

from tokenglass.diagnostics.bench.measure import Miss, Sample, keep_trace
from tokenglass.diagnostics.bench.plan import Configuration, Test
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine.events import Loaded
from tokenglass.engine.system.machine import environment

if TYPE_CHECKING:
    from tokenglass.diagnostics.bench.load import LoadSample

VERSION = 1
# The characters of a missed turn that its row keeps.
_PROMPT_EXCERPT = 200
_REPLY_EXCERPT = 1000


@dataclass
class _LoadRun:
    """What a row keeps of one run of all a load's requests."""

    seconds: float
    failures: Counter[str]  # by cause
    crosstalk: list[dict[str, Any]]  # the replies that hold another request's mark
    marks_echoed: int  # the replies that hold their own
    prompt_tokens: int = 0  # both counts are the server's, and 0 if it gives none
    completion_tokens: int = 0


@dataclass
class Row:
    """All that has been measured of one test under one configuration."""

    configuration: Configuration
    test: Test
    taken: int = 0  # the number of samples
    error: str | None = None  # why no further sample is taken

    # The model
    loaded: Loaded | None = None
    parameter_count: int | None = None
    load_ms: list[float] = field(default_factory=list)
    peak_memory: int | None = None

    # Speed
    prefill_speeds: list[float] = field(default_factory=list)  # in tokens a second, by sample
    decode_speeds: list[float] = field(default_factory=list)
    first_token_ms: list[float] = field(default_factory=list)  # by reply
    gaps_ms: list[float] = field(default_factory=list)
    other_load: list[float] = field(default_factory=list)  # the cores that other processes used, by sample
    token_counts: dict[str, int | None] = field(default_factory=dict)  # of the latest sample

    # Whether the replies are right
    findings: Counter[str] = field(default_factory=Counter)
    garbage: bool = False
    expectations_met: list[bool] = field(default_factory=list)
    misses: dict[int, dict[str, Any]] = field(default_factory=dict)  # by turn: its first miss, and their number
    kl: float | None = None  # from the same file on the CPU reference, for --kl
    kl_base_figures: dict[str, Any] = field(default_factory=dict)  # the keys that --kl-base adds

    # Under load
    load_runs: list[_LoadRun] = field(default_factory=list)
    request_ms: list[float] = field(default_factory=list)  # of each request that completed
    request_speeds: list[float] = field(default_factory=list)  # each request's own decode speed

    def add_findings(self, sample: Sample) -> None:
        """Take in only what the detectors found in a sample, as for a warm-up, whose timing does not count."""
        self.findings.update(sample.findings)
        if sample.garbage:
            self.garbage = True

    def mark_non_finite(self) -> None:
        """Record that a comparison with a reference met logits that are not finite."""
        self.findings["non_finite"] += 1
        self.garbage = True

    def add(self, sample: Sample) -> None:
        """Take in a sample of a synthetic test or of a scenario."""
        self._add_replies(sample)
        self.expectations_met += sample.expectations_met
        for miss in sample.misses:
            if miss.turn not in self.misses:
                self.misses[miss.turn] = _miss_data(miss)
            self.misses[miss.turn]["times"] += 1

        prefill_speed = sample.prefill_speed()
        if prefill_speed and self._times_prefill(sample):
            self.prefill_speeds.append(prefill_speed)
        decode_speed = sample.decode_speed()
        if decode_speed:
            self.decode_speeds.append(decode_speed)

    def _times_prefill(self, sample: Sample) -> bool:
        """Whether the sample has a prefill speed. A prompt that came from the cache has only a first-token time."""
        if self.test.n_gen:
            return False
        if not self.test.n_prompt:
            return True
        cached_beyond_depth = (sample.replies[0].cached_tokens or 0) - self.test.n_depth
        return cached_beyond_depth <= self.test.n_prompt / 2

    def add_load(self, sample: "LoadSample") -> None:
        """Take in one run under load. Its speed is the tokens of all its replies, over the time of the whole run."""
        run = _LoadRun(sample.seconds, sample.failures, sample.crosstalk, sample.marks_echoed)
        self.load_runs.append(run)
        if not sample.replies:
            self.taken += 1
            self.error = f"every request failed: {next(iter(sample.failures))}"
            return
        self._add_replies(sample)
        self.request_ms += sample.whole_ms
        self.request_speeds += [reply.tokens_per_second for reply in sample.replies if reply.tokens_per_second]
        run.prompt_tokens = self.token_counts["prompt_tokens"] or 0
        run.completion_tokens = self.token_counts["completion_tokens"] or 0
        if run.completion_tokens:
            self.decode_speeds.append(run.completion_tokens / run.seconds)
        if run.crosstalk:
            self.garbage = True
            self.findings["crosstalk"] += len(run.crosstalk)

    def _add_replies(self, sample: Sample) -> None:
        """Count a sample, and take in what every kind of test has: findings, latencies and token counts."""
        self.taken += 1
        self.add_findings(sample)
        for reply in sample.replies:
            if reply.ttft_ms is not None:
                self.first_token_ms.append(reply.ttft_ms)
            self.gaps_ms += [round(gap, 3) for gap in reply.gaps_ms]
        self.loaded = sample.replies[-1].loaded
        self.token_counts = _token_counts(sample.replies)

    def data(self) -> dict[str, Any]:
        """The row as `-o json` prints it."""
        settings = self.configuration.settings(self.test)
        loaded = self.loaded or Loaded(settings.model or "", "")
        swept = {name: getattr(settings, name) for name in self.configuration.swept}
        if self.configuration.place:
            swept["url"] = self.configuration.place
        return {
            "version": VERSION,
            "model": loaded.name,
            "label": loaded.label,
            "test": self.test.name,
            "n_prompt": self.test.n_prompt,
            "n_gen": self.test.n_gen,
            "n_depth": self.test.n_depth,
            "swept": swept,
            **self._speed_data(),
            "itl_between": "chunks" if loaded.remote else "tokens",
            "load_ms": _median(self.load_ms),
            "peak_memory_bytes": self.peak_memory,
            "kv_capacity": loaded.context,
            "kv_bytes": loaded.kv_bytes,
            "offloaded_layers": loaded.offload.layers if loaded.offload else None,
            **self.token_counts,
            **self._quality_data(),
            **self._size_data(loaded),
            **self._load_data(),
            "other_load": _mean(self.other_load),
            "error": self.error,
            "samples": {
                "prefill": self.prefill_speeds,
                "decode": self.decode_speeds,
                "ttft": self.first_token_ms,
                "gaps": self.gaps_ms,
                "loads": self.load_ms,
            },
            "settings": settings.values("Model", "Runtime", "Offload", "Sampling"),
            "environment": _environment_data(loaded),
        }

    def _speed_data(self) -> dict[str, Any]:
        """The keys on speed. The row's own speed is that of prefill in a prompt test, and of decoding in any other."""
        is_prompt_test = self.test.n_prompt and not self.test.load
        speeds = self.prefill_speeds if is_prompt_test else self.decode_speeds
        return {
            "avg_ts": _mean(speeds),
            "stddev_ts": statistics.stdev(speeds) if len(speeds) > 1 else None,
            "samples_ts": speeds,
            "prefill_ts": _mean(self.prefill_speeds),
            "decode_ts": _mean(self.decode_speeds),
            "ttft_ms": percentiles(self.first_token_ms),
            "itl_ms": percentiles(self.gaps_ms),
        }

    def _quality_data(self) -> dict[str, Any]:
        """The keys on whether the replies are right. Those of --kl-base take the place of those of --kl."""
        expected = None
        if self.expectations_met:
            expected = {"met": self.expectations_met.count(True), "total": len(self.expectations_met)}
        return {
            "findings": dict(self.findings),
            "garbage": self.garbage,
            "expected": expected,
            "missed": list(self.misses.values()),
            "kl": self.kl,
            "kl_reference": None if self.kl is None else "the same file on the CPU reference",
            **self.kl_base_figures,
        }

    def _size_data(self, loaded: Loaded) -> dict[str, Any]:
        """The keys on the size of the file, and of llama.cpp's buffers on all devices together."""
        bits_per_weight = None
        if loaded.size and self.parameter_count:
            bits_per_weight = round(8 * loaded.size / self.parameter_count, 2)
        buffers = None
        if loaded.memory:
            buffers = {
                "weights": sum(device.weights for device in loaded.memory),
                "cache": sum(device.cache for device in loaded.memory),
                "compute": sum(device.compute for device in loaded.memory),
            }
        return {
            "model_size": loaded.size,
            "model_n_params": self.parameter_count,
            "bits_per_weight": bits_per_weight,
            "memory_bytes": buffers,
        }

    def _load_data(self) -> dict[str, Any]:
        """The keys of a test under load, with vLLM's names. Token figures are None if the server counts none."""
        load = self.test.load
        if not load or not self.load_runs:
            return {"concurrency": load.concurrency if load else None, "output_throughput": None}
        seconds = sum(run.seconds for run in self.load_runs)
        input_tokens = sum(run.prompt_tokens for run in self.load_runs)
        output_tokens = sum(run.completion_tokens for run in self.load_runs)
        failures: Counter[str] = Counter()
        crosstalk = []
        for run in self.load_runs:
            failures += run.failures
            crosstalk += run.crosstalk
        total_throughput = None
        if input_tokens and output_tokens:
            total_throughput = (input_tokens + output_tokens) / seconds
        return {
            "concurrency": load.concurrency,
            "request_rate": load.rate,
            "duration": seconds,
            "completed": len(self.request_ms),
            "failed": failures.total(),
            "failures": dict(failures),
            "total_input_tokens": input_tokens or None,
            "total_output_tokens": output_tokens or None,
            "request_throughput": len(self.request_ms) / seconds,
            "output_throughput": output_tokens / seconds if output_tokens else None,
            "total_token_throughput": total_throughput,
            "per_request_ts": _mean(self.request_speeds),
            "tpot_ms": percentiles([1000 / speed for speed in self.request_speeds]),
            "e2el_ms": percentiles(self.request_ms),
            "crosstalk": crosstalk,
            "marks_echoed": sum(run.marks_echoed for run in self.load_runs),
        }


def percentiles(values: list[float]) -> dict[str, float | None]:
    """The median, and the 95th and 99th percentiles."""
    return {"median": _median(values), "p95": _percentile(values, 95), "p99": _percentile(values, 99)}


def _percentile(values: list[float], percent: int) -> float | None:
    """The percentile, or None if there are too few values for one of them to lie beyond it."""
    if len(values) * (100 - percent) < 100:
        return None
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _token_counts(replies: list[Recording]) -> dict[str, int | None]:
    """The token counts of a sample's replies together. A count that any reply lacks is None."""
    return {
        "prompt_tokens": _combine(sum, [reply.prompt_tokens for reply in replies]),
        "cached_tokens": _combine(sum, [reply.cached_tokens for reply in replies]),
        "completion_tokens": _combine(sum, [reply.completion_tokens for reply in replies]),
        "kv_used": _combine(max, [reply.kv_used for reply in replies]),
        "drafted": sum(reply.done.drafted for reply in replies if reply.done),
        "accepted": sum(reply.done.accepted for reply in replies if reply.done),
    }


def _combine(function: Callable[[list[int]], int], counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return function(known) if len(known) == len(counts) else None


def _miss_data(miss: Miss) -> dict[str, Any]:
    """Write the trace of a turn's first miss, and give its entry in `missed`, which has yet to be counted."""
    text = miss.reply.text
    for call in miss.reply.calls:
        if not call.text:  # a server gives a call apart from the reply's text
            text += f"{call.name}({call.arguments})"
    return {
        "turn": miss.turn,
        "prompt": miss.prompt[:_PROMPT_EXCERPT],
        "cause": miss.cause,
        "reply": text[:_REPLY_EXCERPT],
        "trace": keep_trace(miss.reply.request, miss.events),
        "times": 0,
    }


def _environment_data(loaded: Loaded) -> dict[str, Any]:
    """When and on what the row was measured."""
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "tokenglass": version("tokenglass"),
        "platform": platform.platform(),
        "hardware": environment()["hardware"],
        "python": platform.python_version(),
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "build": loaded.build,
        "fingerprint": loaded.fingerprint,
        "quantisation": loaded.quantisation,
        "threads": loaded.threads,
        "ubatch": loaded.ubatch,
    }
