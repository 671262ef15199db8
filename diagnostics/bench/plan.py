"""From flags to the configurations and tests of a benchmark."""

from dataclasses import dataclass
from itertools import product
from math import inf, prod
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.schema import MOST, named
from tokenglass.diagnostics.bench.scenario import Scenario
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote.command_secrets import public

MOST_CONFIGURATIONS, MOST_STREAMS = 1000, 512
_NEVER_SPLIT = (
    "system",
    "template",
    "url",
    "rpc",
    "api_key_env",
    "chat_template_kwargs",
    "tools",
    "json_schema",
    "grammar",
)
_SLASHED = ("device", "tensor_split")  # as in llama-bench, a slash joins within one value


@dataclass(frozen=True)
class Load:
    concurrency: int | None  # the most requests under way
    rate: float | None  # requests that begin each second, on average; None is as fast as they may
    requests: int
    replayed: tuple[Exchange, ...] = ()


@dataclass(frozen=True)
class Test:
    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0
    scenario: Scenario | None = None
    load: Load | None = None

    @property
    def name(self) -> str:
        if self.scenario:
            return self.scenario.name
        if load := self.load:
            what = "replay" if load.replayed else f"pp{self.n_prompt}+tg{self.n_gen}"
            return (
                what + f" x{load.concurrency}" * bool(load.concurrency) + (f" @ {load.rate:g}/s" if load.rate else "")
            )
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


@dataclass
class Configuration:
    base: Settings  # the defaults and files
    flags: dict[str, Any]  # these also override a scenario's settings
    swept: list[str]
    place: str | None = None  # what names its server, or "local", where there are several

    def settings(self, test: Test | None = None, longest: int = 0) -> Settings:
        """`longest` is the most tokens that a synthetic test needs, which an unset context grows to hold."""
        settings = self.base.changed(test.scenario.settings if test and test.scenario else None).changed(self.flags)
        context = max(4096, longest) if settings.context is None and longest > 2048 and not settings.url else None
        return settings.changed(trace=False, context=context or settings.context)


def sweeps(name: str) -> bool:
    """Whether a comma list in this setting is a sweep."""
    return name in SPECS and name not in _NEVER_SPLIT


def configurations(base: Settings, flags: dict[str, Any]) -> list[Configuration]:
    """Every combination of the comma lists."""
    choices: dict[str, list[Any]] = {}
    for name, value in flags.items():
        values = value.split(",") if isinstance(value, str) and sweeps(name) else [value]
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


def loads(
    prompt: str | None,
    generate: str | None,
    concurrency: str | None,
    rate: str | None,
    requests: int | None,
    replayed: list[Exchange],
) -> list[Test]:
    try:
        rates = [float(part) for part in rate.split(",")] if rate else [inf]
    except ValueError:
        rates = [0]
    limits: list[Any] = _counts("--concurrency", concurrency) if concurrency else [None if rate else 1]
    if not all(each > 0 for each in rates) or not all(each is None or 0 < each <= MOST_STREAMS for each in limits):
        raise InputError(f"--request-rate takes numbers above 0 or inf, and --concurrency from 1 to {MOST_STREAMS}")
    sizes = [(0, 0)] if replayed else [*product(_counts("-p", prompt or "128"), _counts("-n", generate or "64"))]
    if not replayed and not all(map(all, sizes)):
        raise InputError("under load, each request has both a prompt and a reply: -p and -n must be above 0")
    return [
        Test(
            size[0],
            size[1],
            load=Load(
                most,
                None if each == inf else each,
                requests or max(16, 4 * (most or 0), len(replayed) * (most or 1)),
                tuple(replayed),
            ),
        )
        for size, most, each in product(sizes, limits, rates)
    ]


def placed(base: Settings, flags: dict[str, Any], places: dict[str, str | None]) -> list[Configuration]:
    """For each server's address, by its label; None is the local engine, which then has -m to itself."""
    found, own = [], named("model", "Runtime", "Offload", "watch") if None in places.values() else []
    for label, url in places.items():
        address, _, served = (url or "").partition("#")
        values = {name: value for name, value in flags.items() if not (url and name in own)} | {"url": address or None}
        found += (
            new := configurations(
                base.changed(model=None) if url and own else base, values | ({"model": served} if served else {})
            )
        )
        for each in new:
            each.place = public(label) if len(places) > 1 else None
    return found
