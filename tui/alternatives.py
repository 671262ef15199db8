"""Words and figures for the tokens that could have been drawn."""

from tokenglass.engine.events import Alternative
from tokenglass.tui.formatting import figure

_TRUNCATING_SAMPLERS = ("top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc")


def percent(probability: float | None) -> str:
    if probability and probability < 0.001:
        return "<0.1%"
    return figure(probability, "{:.1%}")


def describe_fate(alternative: Alternative) -> str:
    """Which stage of sampling removed an alternative, and which stages changed its probability before that."""
    if not alternative.fate:
        return ""
    stages = alternative.fate.split(", ")
    if stages[-1] == "banned":
        return "banned"
    if stages[0] == "grammar":
        return "cut by grammar"
    if "top_n_sigma" in stages:  # it keeps what it cuts, at a probability of zero, so later stages mean nothing
        stages = stages[: stages.index("top_n_sigma") + 1]
    phrases = []
    if stages[-1] in _TRUNCATING_SAMPLERS:
        cutting_stage = stages.pop()
        phrases.append(f"cut by {cutting_stage}")
    if stages:
        phrases.append(f"moved by {' and '.join(stages)}")
    return ", ".join(phrases)
