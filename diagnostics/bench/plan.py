"""From flags to the configurations and tests of a benchmark."""

from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.schema import MOST
from tokenglass.diagnostics.bench.scenario import Scenario

MOST_CONFIGURATIONS = 1000
_NEVER_SPLIT = ("system", "template", "url", "rpc", "api_key_env", "chat_template_kwargs")
_SLASHED = ("device", "tensor_split")  # as in llama-bench, a slash joins within one value


@dataclass(frozen=True)
class Test:
    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0
    scenario: Scenario | None = None

    @property
    def name(self) -> str:
        if self.scenario:
            return self.scenario.name
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


@dataclass
class Configuration:
    base: Settings  # the defaults and files
    flags: dict[str, Any]  # these also override a scenario's settings
    swept: list[str]

    def settings(self, test: Test | None = None, longest: int = 0) -> Settings:
        """`longest` is the most tokens that a synthetic test needs, which an unset context grows to hold."""
        settings = self.base.changed(test.scenario.settings if test and test.scenario else None).changed(self.flags)
        context = max(4096, longest) if settings.context is None and longest > 2048 and not settings.url else None
        return settings.changed(trace=False, context=context or settings.context)


def configurations(base: Settings, flags: dict[str, Any]) -> list[Configuration]:
    """Every combination of the comma lists."""
    choices: dict[str, list[Any]] = {}
    for name, value in flags.items():
        values = value.split(",") if isinstance(value, str) and name not in _NEVER_SPLIT else [value]
        values = [each.replace("/", ",") for each in values] if name in _SLASHED else values
        choices[name] = list(dict.fromkeys(SPECS[name].check(each) for each in values))
    if (count := prod(map(len, choices.values()))) > MOST_CONFIGURATIONS:
        raise InputError(f"the sweep has {count} configurations, over the limit of {MOST_CONFIGURATIONS}")
    swept = [name for name, values in choices.items() if len(values) > 1]
    return [Configuration(base, dict(zip(choices, each, strict=True)), swept) for each in product(*choices.values())]


def _counts(flag: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 9 and int(part) <= MOST for part in parts):
        raise InputError(f"{flag} takes numbers of tokens up to {MOST}, separated by commas, not {text!r}")
    return list(dict.fromkeys(map(int, parts)))


def tests(prompt: str | None, generate: str | None, depth: str, scenarios: list[Scenario]) -> list[Test]:
    """With a scenario, the synthetic tests run only if asked for."""
    prompts = _counts("-p", prompt or ("0" if scenarios else "512"))
    lengths = _counts("-n", generate or ("0" if scenarios else "128"))
    found = []
    for n_depth in _counts("-d", depth):
        found += [Test(n_prompt=count, n_depth=n_depth) for count in prompts if count]
        found += [Test(n_gen=count, n_depth=n_depth) for count in lengths if count]
    if not found and not scenarios:
        raise InputError("there is nothing to measure: give -p, -n or --scenario")
    return found + [Test(scenario=scenario) for scenario in scenarios]
