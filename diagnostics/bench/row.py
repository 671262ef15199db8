"""One configuration's samples of one test. docs/formats.md lists the keys."""

import platform
import statistics
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import psutil

from tokenglass.diagnostics.bench.measure import Sample
from tokenglass.diagnostics.bench.plan import Configuration, Test
from tokenglass.engine.events import Loaded
from tokenglass.engine.system.machine import environment

if TYPE_CHECKING:
    from tokenglass.diagnostics.bench.load import Loading

VERSION = 1


def spread(values: list[float]) -> dict[str, float | None]:
    """A percentile is given only where at least one sample lies beyond it."""
    cuts = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else []
    found = {f"p{share}": cuts[share - 1] if len(values) * (100 - share) >= 100 else None for share in (95, 99)}
    return {"median": statistics.median(values) if values else None, **found}


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None


@dataclass
class Row:
    configuration: Configuration
    test: Test
    loaded: Loaded | None = None
    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)
    ttft: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    loads: list[float] = field(default_factory=list)
    others: list[float] = field(default_factory=list)  # cores that other processes used during each sample
    findings: Counter[str] = field(default_factory=Counter)
    expected: list[bool] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    taken: int = 0
    garbage: bool = False
    memory: int | None = None
    kl: float | None = None
    error: str | None = None
    fidelity: dict[str, Any] = field(default_factory=dict)  # against --kl-base
    parameters: int | None = None
    missed: dict[int, dict[str, Any]] = field(default_factory=dict)  # by turn: its first miss, and their number
    runs: list[dict[str, Any]] = field(default_factory=list)  # under load
    whole: list[float] = field(default_factory=list)
    each: list[float] = field(default_factory=list)  # each request's own decode speed

    def check(self, sample: Sample) -> None:
        self.findings.update(sample.findings)
        self.garbage |= sample.garbage

    def add(self, sample: Sample) -> None:
        self.check(sample)
        self.taken += 1
        self.expected += sample.expected
        for miss in sample.missed:
            self.missed[miss["turn"]] = self.missed.get(miss["turn"]) or miss | {"trace": miss["trace"](), "times": 0}
            self.missed[miss["turn"]]["times"] += 1
        # A prompt that came from the cache has a first-token time, but no prefill speed.
        reused = sample.replies[0].cached_tokens or 0
        cached = self.test.n_prompt and reused > self.test.n_depth + self.test.n_prompt / 2
        self.prefill += filter(None, [None if self.test.n_gen or cached else sample.rate(prefill=True)])
        self.decode += filter(None, [sample.rate(prefill=False)])
        replies = sample.replies
        self.ttft += [reply.ttft_ms for reply in replies if reply.ttft_ms is not None]
        self.gaps += [round(gap, 3) for reply in replies for gap in reply.gaps_ms]
        self.loaded = replies[-1].loaded
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "kv_used"):
            counts = [getattr(reply, name) for reply in replies]
            self.figures[name] = None if None in counts else max(counts) if name == "kv_used" else sum(counts)
        self.figures["drafted"] = sum(reply.done.drafted for reply in replies if reply.done)
        self.figures["accepted"] = sum(reply.done.accepted for reply in replies if reply.done)

    def add_load(self, run: "Loading") -> None:
        self.runs.append({key: getattr(run, key) for key in ("seconds", "failures", "crossed", "echoed")})
        self.whole += run.whole_ms
        self.each += filter(None, (reply.tokens_per_second for reply in run.replies))
        if not run.replies:
            self.taken, self.error = self.taken + 1, f"every request failed: {next(iter(run.failures))}"
            return
        self.add(run)
        self.runs[-1] |= {name: self.figures[name] for name in ("prompt_tokens", "completion_tokens")}
        self.prefill, self.decode = (
            [],
            [r["completion_tokens"] / r["seconds"] for r in self.runs if r.get("completion_tokens")],
        )
        self.garbage |= bool(run.crossed)
        self.findings.update(["crosstalk"] * len(run.crossed))

    def _under_load(self) -> dict[str, Any]:
        """With vLLM's names. Token counts are the server's, so one that gives none has no throughput in tokens."""
        if not (load := self.test.load) or not self.runs:
            return {"concurrency": load and load.concurrency, "output_throughput": None}
        seconds, failures = (
            sum(run["seconds"] for run in self.runs),
            sum((run["failures"] for run in self.runs), Counter[str]()),
        )
        read, written = (
            sum(run.get(name) or 0 for run in self.runs) for name in ("prompt_tokens", "completion_tokens")
        )
        return {
            "concurrency": load.concurrency,
            "request_rate": load.rate,
            "duration": seconds,
            "completed": len(self.whole),
            "failed": failures.total(),
            "failures": dict(failures),
            "total_input_tokens": read or None,
            "total_output_tokens": written or None,
            "request_throughput": len(self.whole) / seconds,
            "output_throughput": written / seconds or None,
            "total_token_throughput": (read + written) / seconds if read and written else None,
            "per_request_ts": _mean(self.each),
            "tpot_ms": spread([1000 / each for each in self.each]),
            "e2el_ms": spread(self.whole),
            "crosstalk": [each for run in self.runs for each in run["crossed"]],
            "marks_echoed": sum(run["echoed"] for run in self.runs),
        }

    def data(self) -> dict[str, Any]:
        test, settings = self.test, self.configuration.settings(self.test)
        loaded = self.loaded or Loaded(settings.model or "", "")
        samples, place = self.prefill if test.n_prompt and not test.load else self.decode, self.configuration.place
        buffers = {part: sum(getattr(each, part) for each in loaded.memory) for part in ("weights", "cache", "compute")}
        return {
            "version": VERSION,
            "model": loaded.name,
            "label": loaded.label,
            "test": test.name,
            "n_prompt": test.n_prompt,
            "n_gen": test.n_gen,
            "n_depth": test.n_depth,
            "swept": {name: getattr(settings, name) for name in self.configuration.swept}
            | ({"url": place} if place else {}),
            "avg_ts": _mean(samples),
            "stddev_ts": statistics.stdev(samples) if len(samples) > 1 else None,
            "samples_ts": samples,
            "prefill_ts": _mean(self.prefill),
            "decode_ts": _mean(self.decode),
            "ttft_ms": spread(self.ttft),
            "itl_ms": spread(self.gaps),
            "itl_between": "chunks" if loaded.remote else "tokens",
            "load_ms": statistics.median(self.loads) if self.loads else None,
            "peak_memory_bytes": self.memory,
            "kv_capacity": loaded.context,
            "kv_bytes": loaded.kv_bytes,
            "offloaded_layers": loaded.offload.layers if loaded.offload else None,
            **self.figures,
            "findings": dict(self.findings),
            "garbage": self.garbage,
            "expected": {"met": sum(self.expected), "total": len(self.expected)} if self.expected else None,
            "missed": list(self.missed.values()),
            "kl": self.kl,
            "kl_reference": None if self.kl is None else "the same file on the CPU reference",
            **self.fidelity,
            "model_size": loaded.size,
            "model_n_params": self.parameters,
            "bits_per_weight": round(8 * loaded.size / self.parameters, 2) if loaded.size and self.parameters else None,
            "memory_bytes": buffers if loaded.memory else None,
            **self._under_load(),
            "other_load": _mean(self.others),
            "error": self.error,
            "samples": {name: getattr(self, name) for name in ("prefill", "decode", "ttft", "gaps", "loads")},
            "settings": settings.values("Model", "Runtime", "Offload", "Sampling"),
            "environment": {
                "date": datetime.now(UTC).isoformat(timespec="seconds"),
                "tokenglass": version("tokenglass"),
                "platform": platform.platform(),
                "hardware": environment()["hardware"],
                "python": platform.python_version(),
                "cpus": psutil.cpu_count(),
                "memory_bytes": psutil.virtual_memory().total,
                **{key: getattr(loaded, key) for key in ("build", "fingerprint", "quantisation", "threads", "ubatch")},
            },
        }
