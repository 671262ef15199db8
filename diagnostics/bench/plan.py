"""From flags to the configurations and tests of a benchmark. Each pair of the two becomes a row."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.schema import MAX_TOKENS, named
from tokenglass.diagnostics.bench.scenario import Scenario
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote.command_secrets import without_secrets

_MOST_CONFIGURATIONS = 1000
_MOST_CONCURRENCY = 512
_MOST_DIGITS = 8  # in a number of tokens

# The defaults of -p and -n.
_PROMPT_TOKENS = "512"
_REPLY_TOKENS = "128"
_PROMPT_TOKENS_UNDER_LOAD = "128"
_REPLY_TOKENS_UNDER_LOAD = "64"
# Without --num-prompts, a load has at least this many requests, and this many for each that is under way at once.
_FEWEST_REQUESTS = 16
_REQUESTS_PER_CLIENT = 4

# Without -c, a test of more than this many tokens is given a context that holds it, and at least the second size.
_LONG_TEST = 2048
_CONTEXT_FOR_A_LONG_TEST = 4096

# The settings in which a comma is part of the value.
_NEVER_SWEPT = (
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
_SLASH_FOR_COMMA = ("device", "tensor_split")  # as in llama-bench, a slash joins the parts of one value


@dataclass(frozen=True)
class Load:
    """Requests that go to a server side by side."""

    concurrency: int | None  # the most requests under way
    rate: float | None  # requests that begin each second, on average; None is as fast as they may
    requests: int
    replayed: tuple[Exchange, ...] = ()  # tapped requests, to send in place of synthetic ones


@dataclass(frozen=True)
class Test:
    """What a row measures: a scenario, a load, or a synthetic prefill or decode. The counts are llama-bench's."""

    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0  # tokens that are already in the cache
    scenario: Scenario | None = None
    load: Load | None = None

    @property
    def name(self) -> str:
        """The name in the table, such as "pp512", "tg128 @ d256" or "pp128+tg64 x4"."""
        if self.scenario:
            return self.scenario.name
        if self.load:
            name = "replay" if self.load.replayed else f"pp{self.n_prompt}+tg{self.n_gen}"
            if self.load.concurrency:
                name += f" x{self.load.concurrency}"
            if self.load.rate:
                name += f" @ {self.load.rate:g}/s"
            return name
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        if self.n_depth:
            name += f" @ d{self.n_depth}"
        return name


@dataclass
class Configuration:
    """One combination of the swept settings, on one server or on this machine."""

    base: Settings  # from the defaults and the settings files
    flags: dict[str, Any]  # these also override a scenario's settings
    swept: list[str]  # the names of the flags that differ between configurations
    place: str | None = None  # what names its server, or "local"; None unless there are several places

    def settings(self, test: Test | None = None, longest: int = 0) -> Settings:
        """The settings for a test. `longest` is the most tokens that any synthetic test of the benchmark needs."""
        scenario_settings = test.scenario.settings if test and test.scenario else None
        settings = self.base.changed(scenario_settings).changed(self.flags)
        context = settings.context
        if context is None and longest > _LONG_TEST and not settings.url:
            context = max(_CONTEXT_FOR_A_LONG_TEST, longest)
        return settings.changed(trace=False, context=context)


def sweeps(name: str) -> bool:
    """Whether a comma list in this setting is a sweep."""
    return name in SPECS and name not in _NEVER_SWEPT


def configurations(base: Settings, flags: dict[str, Any]) -> list[Configuration]:
    """Make a configuration for every combination of the flags' comma lists."""
    choices = {name: _swept_values(name, value) for name, value in flags.items()}
    count = math.prod(len(values) for values in choices.values())
    if count > _MOST_CONFIGURATIONS:
        raise InputError(f"the sweep has {count} configurations, over the limit of {_MOST_CONFIGURATIONS}")
    swept = [name for name, values in choices.items() if len(values) > 1]
    combinations = product(*choices.values())
    return [Configuration(base, dict(zip(choices, values, strict=True)), swept) for values in combinations]


def _swept_values(name: str, given: Any) -> list[Any]:
    """The distinct values that a flag stands for, each checked."""
    values = [given]
    if isinstance(given, str) and sweeps(name):
        values = given.split(",")
    if name in _SLASH_FOR_COMMA:
        values = [value.replace("/", ",") for value in values]
    return list(dict.fromkeys(SPECS[name].check(value) for value in values))


def configurations_by_place(
    base: Settings, flags: dict[str, Any], places: dict[str, str | None]
) -> list[Configuration]:
    """Make the configurations for each place, given by its label as URL or URL#MODEL, or as None for this machine.

    Where this machine is among them, -m and the settings of the runtime go to it alone.
    """
    server_base = base
    server_flags = flags
    if None in places.values():
        local_only = named("model", "Runtime", "Offload", "watch")
        server_base = base.changed(model=None)
        server_flags = {name: value for name, value in flags.items() if name not in local_only}

    all_configurations = []
    for label, url in places.items():
        if url:
            at_this_place = configurations(server_base, server_flags | _flags_of_url(url))
        else:
            at_this_place = configurations(base, flags | {"url": None})
        if len(places) > 1:
            for configuration in at_this_place:
                configuration.place = without_secrets(label)
        all_configurations += at_this_place
    return all_configurations


def _flags_of_url(url: str) -> dict[str, str | None]:
    """The flags that URL or URL#MODEL stands for."""
    address, _, model = url.partition("#")
    flags = {"url": address or None}
    if model:
        flags["model"] = model
    return flags


def tests(prompt: str | None, generate: str | None, depth: str, scenarios: list[Scenario]) -> list[Test]:
    """Make the tests of -p, -n, -d and --scenario. With a scenario, the synthetic tests run only if asked for."""
    default_prompt = "0" if scenarios else _PROMPT_TOKENS
    default_generate = "0" if scenarios else _REPLY_TOKENS
    prompt_lengths = _counts("-p", prompt or default_prompt)
    reply_lengths = _counts("-n", generate or default_generate)
    planned = []
    for n_depth in _counts("-d", depth):
        planned += [Test(n_prompt=length, n_depth=n_depth) for length in prompt_lengths if length]
        planned += [Test(n_gen=length, n_depth=n_depth) for length in reply_lengths if length]
    planned += [Test(scenario=scenario) for scenario in scenarios]
    if not planned:
        raise InputError("there is nothing to measure: give -p, -n or --scenario")
    return planned


def load_tests(
    prompt: str | None,
    generate: str | None,
    concurrency: str | None,
    rate: str | None,
    requests: int | None,
    replayed: list[Exchange],
) -> list[Test]:
    """Make a test under load for every combination of -p, -n, --concurrency and --request-rate."""
    concurrencies, rates = _concurrencies_and_rates(concurrency, rate)
    if replayed:  # the requests bring their own lengths
        prompt_lengths = [0]
        reply_lengths = [0]
    else:
        prompt_lengths = _counts("-p", prompt or _PROMPT_TOKENS_UNDER_LOAD)
        reply_lengths = _counts("-n", generate or _REPLY_TOKENS_UNDER_LOAD)
        if 0 in prompt_lengths or 0 in reply_lengths:
            raise InputError("under load, each request has both a prompt and a reply: -p and -n must be above 0")

    planned = []
    for n_prompt, n_gen, clients, per_second in product(prompt_lengths, reply_lengths, concurrencies, rates):
        load = Load(
            concurrency=clients,
            rate=None if per_second == math.inf else per_second,
            requests=requests or _default_requests(clients or 1, replayed),
            replayed=tuple(replayed),
        )
        planned.append(Test(n_prompt, n_gen, load=load))
    return planned


def _concurrencies_and_rates(concurrency: str | None, rate: str | None) -> tuple[list[int | None], list[float]]:
    """Read --concurrency and --request-rate. With neither, there is one request at a time, as fast as it may be."""
    refusal = f"--request-rate takes numbers above 0 or inf, and --concurrency from 1 to {_MOST_CONCURRENCY}"
    concurrencies: list[int | None] = [None] if rate else [1]
    if concurrency:
        counts = _counts("--concurrency", concurrency)
        if not all(0 < count <= _MOST_CONCURRENCY for count in counts):
            raise InputError(refusal)
        concurrencies = list(counts)
    try:
        rates = [float(part) for part in (rate or "inf").split(",")]
    except ValueError:
        raise InputError(refusal) from None
    if not all(per_second > 0 for per_second in rates):
        raise InputError(refusal)
    return concurrencies, rates


def _default_requests(clients: int, replayed: list[Exchange]) -> int:
    """Enough requests for each client to send several, and a whole replayed session."""
    return max(_FEWEST_REQUESTS, clients * _REQUESTS_PER_CLIENT, clients * len(replayed))


def _counts(flag: str, text: str) -> list[int]:
    """Read a flag's comma list of whole numbers, without repeats."""
    parts = [part.strip() for part in text.split(",")]
    for part in parts:
        if not part.isdecimal() or len(part) > _MOST_DIGITS or int(part) > MAX_TOKENS:
            raise InputError(f"{flag} takes numbers of tokens up to {MAX_TOKENS}, separated by commas, not {text!r}")
    return list(dict.fromkeys(int(part) for part in parts))
