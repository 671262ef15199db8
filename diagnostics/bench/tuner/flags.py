"""Tuned settings as flags."""

from typing import Any

from tokenglass.configs import SPECS, Settings, shell
from tokenglass.diagnostics.bench.tuner.knobs import TUNED, USUAL_MICRO_BATCH
from tokenglass.engine.remote import llama_flags
from tokenglass.engine.system.machine import usable_cores


def worth_giving(winner: Settings, start: Settings) -> dict[str, Any]:
    """The tuned values that changed, or that a run with no flags would not have."""
    usual = {name: SPECS[name].default for name in TUNED}
    usual |= {
        "threads": usable_cores(),
        "ubatch": USUAL_MICRO_BATCH,
        "batch": max(USUAL_MICRO_BATCH, winner.ubatch or 0),
    }
    values = {name: getattr(winner, name) for name in TUNED}
    return {name: value for name, value in values.items() if value != usual[name] or value != getattr(start, name)}


def to_save(values: dict[str, Any]) -> dict[str, Any]:
    """A thread for each core is left unset, which also lets their number follow the load."""
    return values | {"threads": None} if values.get("threads") == usable_cores() else values


def with_auto(values: dict[str, Any]) -> dict[str, Any]:
    """Tokenglass's flags unset a number by "auto", also where a file sets it."""
    return {name: "auto" if value is None and SPECS[name].bounds else value for name, value in values.items()}


def spelt(values: dict[str, Any]) -> str:
    words = []
    for name, value in values.items():
        if isinstance(value, str):
            value = shell.quote(value)
        if value is not None:
            words.append(SPECS[name].as_flag(value))
    return " ".join(words)


def described(changes: dict[str, Any]) -> str:
    """Their flags, and those that are to be left out."""
    left_out = [f"no {SPECS[name].flags[0]}" for name, value in changes.items() if value is None]
    return ", ".join(filter(None, [spelt(changes), *left_out]))


def for_server(values: dict[str, Any]) -> str:
    """The same for llama-server. A batch that only makes room for the micro-batch is left to its larger default."""
    if USUAL_MICRO_BATCH <= values.get("batch", 0) <= llama_flags.DEFAULT_BATCH:
        values = values | {"batch": None}
    return " ".join([spelt(llama_flags.with_a_flag(values)), *llama_flags.needed_beside(values)]).strip()
