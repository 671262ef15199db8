"""How far two runs of the same tokens are apart, and how far healthy ones may be."""

import math
from dataclasses import dataclass
from typing import Any

from tokenglass.engine import InternalError, Settings
from tokenglass.engine.events import Step

# All work on the CPU, by the plainest path that llama.cpp has.
CPU_ONLY: dict[str, Any] = {"gpu_layers": 0, "device": "none", "rpc": None, "tensor_split": None}
CPU_ONLY |= {"cpu_moe": False, "n_cpu_moe": 0, "override_tensor": (), "kv_offload": True}
REFERENCE = CPU_ONLY | {"flash_attn": "off", "cache_type_k": "f16", "cache_type_v": "f16", "draft": "off"}
REFERENCE |= {"swa_full": False, "mmap": True, "mlock": False, "model_draft": None}
# The samplers that `diff` can vary: they need neither a history nor a draw.
RESHAPING = ("logit_bias", "typical", "top_n_sigma", "xtc_probability", "xtc_threshold")
PLAIN_CPU = "the CPU reference"
# The mean KL beyond which a smaller cache is no longer a trade but a fault: about ten times what the starter loses.
_EXPECTED_LOSS = {"f32": 0, "f16": 0, "bf16": 0.05, "q8_0": 0.05, "q5_0": 0.2, "q5_1": 0.2}


def expected_loss(settings: Settings) -> float:
    return max(_EXPECTED_LOSS.get(kind, 0.5) for kind in (settings.cache_type_k, settings.cache_type_v))


def figure(value: float) -> float | None:
    """Three significant digits, for JSON, which has no infinity."""
    return float(f"{value:.3g}") if math.isfinite(value) else None


@dataclass
class Run:
    """Calls to make on a new context: `history` for its state, then `plan` for its logits."""

    settings: Settings
    history: list[Step]
    plan: list[Step]


@dataclass
class Divergence:
    """KL divergence in nats at each compared position; infinite where the logits were not finite."""

    reference: str
    kl: dict[int, float]
    same_top: dict[int, bool]

    def __post_init__(self) -> None:
        if not self.kl:
            raise InternalError(f"no position was compared with {self.reference}")

    def __lt__(self, other: "Divergence") -> bool:
        return self.mean < other.mean

    @property
    def mean(self) -> float:
        return sum(self.kl.values()) / len(self.kl)

    @property
    def worst(self) -> float:
        return max(self.kl.values())

    @property
    def agreement(self) -> float:
        return sum(self.same_top.values()) / len(self.same_top)

    def evidence(self) -> dict[str, Any]:
        figures = {"mean_kl": self.mean, "max_kl": self.worst, "same_top_token": self.agreement}
        return {"reference": self.reference, "positions": len(self.kl), **{n: figure(v) for n, v in figures.items()}}

    def __str__(self) -> str:
        if not math.isfinite(self.worst):
            return "logits that are not finite"
        return f"mean KL {self.mean:.2g}, worst {self.worst:.2g}"


@dataclass(frozen=True)
class Limits:
    """What rounding can explain."""

    mean: float
    token: float
    noise: float  # the mean KL that was measured between two healthy runs

    @staticmethod
    def cap(loose: bool) -> float:
        return 0.05 if loose else 0.01

    @classmethod
    def least(cls, loose: bool = False) -> "Limits":
        """No noise floor gives lower limits, so these need none measured."""
        return cls(cls.cap(loose), 10 * cls.cap(loose), math.nan)

    @classmethod
    def above(cls, noise: Divergence, *, loose: bool = False, touchy: "Divergence | None" = None) -> "Limits":
        """Well above the measured floor, which is capped so that a fault cannot pass itself off as noise.

        `loose` is for a quantised cache or a mixture of experts, where rounding flips whole decisions.
        `touchy` is what mere rounding does to this model on one and the same path. It lifts the cap.
        """
        cap, least = cls.cap(loose), cls.least(loose)
        lift = (3 * touchy.mean, 3 * touchy.worst) if touchy and math.isfinite(touchy.worst) else (0, 0)
        mean, worst = min(noise.mean, max(cap, lift[0])), min(noise.worst, max(5 * cap, lift[1]))
        return cls(max(least.mean, 8 * mean), max(least.token, 10 * worst), noise.mean)

    def exceeded(self, divergence: Divergence) -> bool:
        """One moderate outlier is allowed: near-ties inside a healthy model cause those."""
        *others, worst = sorted(divergence.kl.values())
        if worst > 5 * self.token or (others and others[-1] > self.token):
            return True
        return len(others) >= 4 and sum(others) / len(others) > self.mean

    def first(self, divergence: Divergence) -> int | None:
        """The first position that stands out, or failing that the first that is above the mean's limit."""
        ordered = sorted(divergence.kl.items())
        return next((at for limit in (self.token, self.mean) for at, kl in ordered if kl > limit), None)

    def evidence(self) -> dict[str, Any]:
        return {"noise_floor": figure(self.noise), "mean_limit": figure(self.mean), "token_limit": figure(self.token)}
