"""How far apart two runs of the same tokens are, and how far apart two healthy runs may be."""

import math
from dataclasses import dataclass
from typing import Any

from tokenglass.engine import InternalError, Settings
from tokenglass.engine.events import Step

# The settings that keep all work on the CPU.
CPU_ONLY: dict[str, Any] = {
    "gpu_layers": 0,
    "device": "none",
    "rpc": None,
    "tensor_split": None,
    "cpu_moe": False,
    "n_cpu_moe": 0,
    "override_tensor": (),
    "kv_offload": True,
}
# The settings of the CPU reference: the plainest path that llama.cpp has.
REFERENCE = CPU_ONLY | {
    "flash_attn": "off",
    "cache_type_k": "f16",
    "cache_type_v": "f16",
    "draft": "off",
    "swa_full": False,
    "mmap": True,
    "mlock": False,
    "model_draft": None,
}
PLAIN_CPU = "the CPU reference"
# The samplers that `diff` can vary: they need neither a history nor a draw.
COMPARABLE_SAMPLERS = ("logit_bias", "typical", "top_n_sigma", "xtc_probability", "xtc_threshold")

# By cache type: about ten times the mean KL that the starter model loses with it.
_EXPECTED_LOSS = {"f32": 0, "f16": 0, "bf16": 0.05, "q8_0": 0.05, "q5_0": 0.2, "q5_1": 0.2}
_EXPECTED_LOSS_OF_OTHER_TYPES = 0.5

# The most that a noise floor counts for, so that a fault cannot pass itself off as noise.
_NOISE_CAP = 0.01
_LOOSE_NOISE_CAP = 0.05
_WORST_TOKEN_CAP_FACTOR = 5  # the floor's worst token may count for this many caps
_SENSITIVITY_FACTOR = 3  # the caps rise to this many times what rounding alone does to the model

_MEAN_LIMIT_FACTOR = 8  # times the floor's mean
_TOKEN_LIMIT_FACTOR = 10  # times the floor's worst token
_OUTLIER_FACTOR = 5  # the one outlier that is allowed may reach this many times the limit for a token
_FEWEST_POSITIONS_FOR_A_MEAN = 4


def expected_loss(settings: Settings) -> float:
    """The mean KL beyond which the settings' cache types are no longer a trade for memory, but a fault."""
    cache_types = (settings.cache_type_k, settings.cache_type_v)
    return max(_EXPECTED_LOSS.get(cache_type, _EXPECTED_LOSS_OF_OTHER_TYPES) for cache_type in cache_types)


def figure(value: float) -> float | None:
    """Round to three significant digits for JSON. A value that is not finite becomes None, as JSON cannot hold it."""
    if not math.isfinite(value):
        return None
    return float(f"{value:.3g}")


@dataclass
class Run:
    """Calls to make on a new context: `history` for the state that it leaves, then `plan` for its logits."""

    settings: Settings
    history: list[Step]
    plan: list[Step]


@dataclass
class Divergence:
    """How one run differs from a reference, position by position. Divergences are ordered by their mean KL."""

    reference: str
    kl: dict[int, float]  # in nats; infinite where the logits were not finite
    same_top: dict[int, bool]  # whether the two have the same likeliest token

    def __post_init__(self) -> None:
        if not self.kl:
            raise InternalError(f"no position was compared with {self.reference}")

    def __lt__(self, other: "Divergence") -> bool:
        return self.mean < other.mean

    @property
    def mean(self) -> float:
        return sum(self.kl.values()) / len(self.kl)

    @property
    def median(self) -> float:
        """The middle KL; of an even number of positions, the higher of the two in the middle."""
        return sorted(self.kl.values())[len(self.kl) // 2]

    @property
    def worst(self) -> float:
        return max(self.kl.values())

    @property
    def agreement(self) -> float:
        """The share of positions at which the two have the same likeliest token."""
        return sum(self.same_top.values()) / len(self.same_top)

    def kl_summary(self) -> dict[str, float | None]:
        """The `kl` object of `diff --json`."""
        return {"mean": figure(self.mean), "median": figure(self.median), "max": figure(self.worst)}

    def evidence(self) -> dict[str, Any]:
        return {
            "reference": self.reference,
            "positions": len(self.kl),
            "mean_kl": figure(self.mean),
            "max_kl": figure(self.worst),
            "same_top_token": figure(self.agreement),
        }

    def __str__(self) -> str:
        if not math.isfinite(self.worst):
            return "logits that are not finite"
        return f"mean KL {self.mean:.2g}, worst {self.worst:.2g}"


def _noise_cap(loose: bool) -> float:
    return _LOOSE_NOISE_CAP if loose else _NOISE_CAP


def exceeds_noise_cap(noise: Divergence, *, loose: bool) -> bool:
    """Whether a measured noise floor is more than `Limits.above` would count it for, given no `sensitivity`."""
    cap = _noise_cap(loose)
    return noise.mean > cap or noise.worst > _WORST_TOKEN_CAP_FACTOR * cap


@dataclass(frozen=True)
class Limits:
    """The most KL divergence that rounding can explain.

    Limits are `loose` for a quantised cache or a mixture of experts, where rounding flips whole decisions.
    """

    mean: float
    token: float  # at a single position
    noise: float  # the noise floor: the mean KL that was measured between two healthy runs

    @classmethod
    def least(cls, *, loose: bool = False) -> "Limits":
        """The lowest limits that any noise floor gives. A result within them needs no floor to be measured."""
        cap = _noise_cap(loose)
        return cls(mean=cap, token=_TOKEN_LIMIT_FACTOR * cap, noise=math.nan)

    @classmethod
    def above(cls, noise: Divergence, *, loose: bool, sensitivity: Divergence | None) -> "Limits":
        """Limits well above a measured noise floor, which counts only up to a cap.

        `sensitivity` is what rounding alone does to this model on one and the same path. It lifts the cap, so that a
        model that magnifies rounding is judged against itself.
        """
        mean_cap = _noise_cap(loose)
        worst_cap = _WORST_TOKEN_CAP_FACTOR * mean_cap
        if sensitivity and math.isfinite(sensitivity.worst):
            mean_cap = max(mean_cap, _SENSITIVITY_FACTOR * sensitivity.mean)
            worst_cap = max(worst_cap, _SENSITIVITY_FACTOR * sensitivity.worst)
        least = cls.least(loose=loose)
        return cls(
            mean=max(least.mean, _MEAN_LIMIT_FACTOR * min(noise.mean, mean_cap)),
            token=max(least.token, _TOKEN_LIMIT_FACTOR * min(noise.worst, worst_cap)),
            noise=noise.mean,
        )

    def exceeded(self, divergence: Divergence) -> bool:
        """Whether the divergence is more than rounding explains.

        One moderate outlier is allowed, because near-ties inside a healthy model cause those.
        """
        *others, outlier = sorted(divergence.kl.values())
        if outlier > _OUTLIER_FACTOR * self.token:
            return True
        if others and others[-1] > self.token:
            return True
        if len(others) < _FEWEST_POSITIONS_FOR_A_MEAN:
            return False
        return sum(others) / len(others) > self.mean

    def first(self, divergence: Divergence) -> int | None:
        """The first position above the limit for a token, or failing that, the first above the limit for the mean."""
        by_position = sorted(divergence.kl.items())
        for limit in (self.token, self.mean):
            for position, kl in by_position:
                if kl > limit:
                    return position
        return None

    def evidence(self) -> dict[str, Any]:
        return {"noise_floor": figure(self.noise), "mean_limit": figure(self.mean), "token_limit": figure(self.token)}
