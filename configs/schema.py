"""Every setting, declared once. Flags, files, /set, the settings form and the reference derive from this."""

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from tokenglass.configs.errors import InputError

Group = Literal["Model", "Runtime", "Offload", "Sampling", "Prompt", "Recording", "Interface"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
MOST = 1 << 24  # tokens: above any context, and far inside the 32-bit counts of llama.cpp


def _setting(default: Any, group: Group, flags: str, help: str, **bounds: float) -> Any:
    declared = {"group": group, "flags": tuple(flags.split()), "help": help, "bounds": tuple(bounds.items())}
    return dataclasses.field(default=default, metadata=declared)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """A checked, immutable set of values. Text such as "0.2" or "off" becomes the setting's type."""

    model: str | None = _setting(None, "Model", "-m --model",
        "GGUF file, Hugging Face owner/repo[:quant], safetensors folder or Ollama name; with --url, the served name.")
    url: str | None = _setting(None, "Model", "--url", "Use this OpenAI-compatible endpoint instead of a local model.")
    api_key_env: str = _setting("TOKENGLASS_API_KEY", "Model", "--api-key-env",
        "Environment variable that holds the endpoint's key.")
    timeout: float = _setting(120.0, "Model", "--timeout", "Seconds of silence before an endpoint counts as stalled.",
        gt=0, le=86400)

    context: int | None = _setting(None, "Runtime", "-c --ctx-size",
        "Context in tokens; 0 is the model's trained length. Unset: 4096, or the trained length if less.",
        ge=0, le=MOST)
    threads: int | None = _setting(None, "Runtime", "-t --threads", "CPU threads. Unset: one per usable core.",
        ge=1, le=512)
    batch: int | None = _setting(None, "Runtime", "-b --batch-size",
        "Most tokens in one call to llama.cpp. Unset: 512, or the micro-batch if larger.", ge=1, le=MOST)
    ubatch: int | None = _setting(None, "Runtime", "-ub --ubatch-size",
        "Micro-batch: most tokens in one graph. Unset: 512, or the batch if smaller.", ge=1, le=MOST)
    flash_attn: Literal["auto", "on", "off"] = _setting("auto", "Runtime", "-fa --flash-attn", "Flash attention.")
    cache_type_k: CacheType = _setting("f16", "Runtime", "-ctk --cache-type-k", "Type of the cached keys.")
    cache_type_v: CacheType = _setting("f16", "Runtime", "-ctv --cache-type-v",
        "Type of the cached values. Quantised types need flash attention.")
    draft: Literal["lookup", "off"] = _setting("lookup", "Runtime", "--draft",
        "Draft tokens by looking them up in the context, and verify them in one batch.")
    reuse_context: bool = _setting(True, "Runtime", "--reuse-context",
        "Keep the context and its cache between requests. Off gives each request a new one.")

    gpu_layers: int | Literal["auto", "all"] = _setting("auto", "Offload", "-ngl --n-gpu-layers --gpu-layers",
        "Layers to offload: a number, all (or -1), or auto for as many as fit.", ge=-1, le=MOST)
    device: str | None = _setting(None, "Offload", "-dev --device",
        "Devices to use, comma-separated, as `tokenglass devices` names them; none keeps all work on the CPU.")
    tensor_split: str | None = _setting(None, "Offload", "-ts --tensor-split",
        "Each device's share of the layers, such as 3,1. Unset: by free memory.")
    rpc: str | None = _setting(None, "Offload", "--rpc", "RPC servers to offload to: host:port, comma-separated.")

    temperature: float = _setting(0.7, "Sampling", "--temp --temperature", "Temperature; 0 is greedy.", ge=0, le=100)
    top_k: int = _setting(40, "Sampling", "--top-k", "Keep the k likeliest tokens; 0 is off.", ge=0, le=MOST)
    top_p: float = _setting(0.95, "Sampling", "--top-p",
        "Keep the likeliest tokens that add up to p; 1 is off.", ge=0, le=1)
    min_p: float = _setting(0.05, "Sampling", "--min-p",
        "Drop tokens under this share of the likeliest one; 0 is off.", ge=0, le=1)
    repeat_penalty: float = _setting(1.0, "Sampling", "--repeat-penalty",
        "Scale down the logits of recent tokens; 1 is off.", ge=0.01, le=100)
    repeat_last_n: int = _setting(64, "Sampling", "--repeat-last-n",
        "Window of the repeat, presence and frequency penalties; 0 is off, -1 the whole context.", ge=-1, le=MOST)
    presence_penalty: float = _setting(0.0, "Sampling", "--presence-penalty",
        "Subtracted from the logit of each token in the window.", ge=-100, le=100)
    frequency_penalty: float = _setting(0.0, "Sampling", "--frequency-penalty",
        "Subtracted once per occurrence in the window.", ge=-100, le=100)
    dry_multiplier: float = _setting(0.0, "Sampling", "--dry-multiplier",
        "DRY penalty on tokens that extend a repeated sequence; 0 is off.", ge=0, le=100)
    dry_base: float = _setting(1.75, "Sampling", "--dry-base", "Growth of DRY per further token.", ge=1, le=100)
    dry_allowed_length: int = _setting(2, "Sampling", "--dry-allowed-length",
        "Length of repeat at which DRY starts.", ge=1, le=MOST)
    dry_penalty_last_n: int = _setting(-1, "Sampling", "--dry-penalty-last-n",
        "Window of DRY; 0 is off, -1 the whole context.", ge=-1, le=MOST)
    seed: int | None = _setting(None, "Sampling", "-s --seed",
        "Seed. Unset or -1: a random one, which is reported.", ge=-1, le=2**32 - 2)
    max_tokens: int = _setting(-1, "Sampling", "-n --n-predict --max-tokens",
        "Most tokens in a reply; -1 is until the context is full.", ge=-1, le=MOST)
    stop: tuple[str, ...] = _setting((), "Sampling", "--stop", "End the reply before this text. Repeatable.")
    ignore_eos: bool = _setting(False, "Sampling", "--ignore-eos", "Never sample an end-of-generation token.")
    stop_loops: bool = _setting(True, "Sampling", "--stop-loops",
        "End a runaway loop early. Off under --ignore-eos.")

    system: str | None = _setting(None, "Prompt", "-sys --system", "System prompt.")
    raw: bool = _setting(False, "Prompt", "--raw", "Continue the text as it is, with no chat template.")
    special: bool = _setting(False, "Prompt", "--special", "With --raw, read special-token text as those tokens.")
    template: str | None = _setting(None, "Prompt", "--chat-template-file --template",
        "Jinja file to use instead of the model's chat template.")
    thinking: Literal["auto", "on", "off"] = _setting("auto", "Prompt", "--thinking",
        "The template's enable_thinking; auto leaves it to the template.")

    watch: Literal["auto", "off", "embeddings", "layers"] = _setting("auto", "Recording", "--watch",
        "What to read from the graph. auto is embeddings where that is nearly free, otherwise off.")
    trace: bool = _setting(True, "Recording", "--trace", "Record each reply to a trace file.")
    trace_limit_mb: float = _setting(200.0, "Recording", "--trace-limit-mb",
        "Total size of the traces, in MB; the oldest are deleted beyond it.", gt=0, le=1e6)

    theme: Literal["dark", "light"] = _setting("dark", "Interface", "--theme", "Colours of the chat.")
# fmt: on

    def __post_init__(self) -> None:
        for name, spec in SPECS.items():
            if (value := getattr(self, name)) is not spec.default:
                object.__setattr__(self, name, spec.check(value))

    def changed(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> "Settings":
        """A copy with other values. Keys are setting names or their flags' spellings."""
        return dataclasses.replace(self, **{find(key).name: v for key, v in {**(values or {}), **more}.items()})

    def values(self, *groups: Group) -> dict[str, Any]:
        return {name: getattr(self, name) for name, spec in SPECS.items() if not groups or spec.group in groups}


@dataclass(frozen=True)
class Spec:
    """The declaration of one setting."""

    name: str
    type: Any
    default: Any
    group: Group
    flags: tuple[str, ...]
    help: str
    bounds: tuple[tuple[str, float], ...]

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def accepts(self) -> str:
        """The valid values, in words."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if not self.bounds:
            return {bool: "true or false", tuple[str, ...]: "one or more non-empty texts"}.get(self.type, "text")
        (edge, low), (_, high) = self.bounds
        number = "a number" if self.type is float else "a whole number"
        words = ", auto or all" if self.name == "gpu_layers" else ""
        return f"{number} {'above' if edge == 'gt' else 'from'} {low:.10g} to {high:.10g}{words}"

    def check(self, given: Any) -> Any:
        value = given
        if self.type == tuple[str, ...] and isinstance(value, str):
            value = (value,)
        elif "on" in self.choices and isinstance(value, bool):
            value = "on" if value else "off"
        elif self.default is None and self.bounds and value in ("", "auto", "random", "none"):
            value = None
        try:
            if self.bounds and isinstance(value, bool):
                raise ValueError
            if not (type(value) is str and self.type == str | None):  # so `-m MODEL` opens the chat without pydantic
                value = _adapter(self).validate_python(value)
            for text in value if isinstance(value, tuple) else [value]:
                str(text).encode()  # refuses lone surrogates, which is how bytes that are not UTF-8 arrive in argv
            if isinstance(value, tuple) and "" in value:
                raise ValueError
        except ValueError:
            raise InputError(f"{self.name} ({self.flags[0]}) must be {self.accepts}, not {given!r:.80}") from None
        return value


@cache
def _adapter(spec: Spec) -> Any:
    from pydantic import Field, TypeAdapter

    if not spec.bounds:
        return TypeAdapter(spec.type)
    bounds: dict[str, Any] = dict(spec.bounds)
    number, *others = get_args(spec.type) or (spec.type,)
    bounded: Any = Annotated[number, Field(**bounds)]
    return TypeAdapter(bounded | others[0] if others else bounded)


SPECS = {each.name: Spec(each.name, each.type, each.default, **each.metadata) for each in dataclasses.fields(Settings)}
_SPELLINGS = {key.lstrip("-").replace("-", "_"): spec for spec in SPECS.values() for key in (spec.name, *spec.flags)}


def named(*keys: str) -> list[str]:
    """The settings that have these names or are in these groups."""
    return [name for name, spec in SPECS.items() if {name, spec.group} & {*keys}]


def find(key: str) -> Spec:
    """The setting with this name or flag, such as `temperature`, `temp` or `--temp`."""
    spelling = key.lstrip("-").replace("-", "_")
    if spelling not in _SPELLINGS:
        close = difflib.get_close_matches(spelling, _SPELLINGS, 1)
        raise InputError(f"unknown setting {key!r}" + (f"; did you mean {_SPELLINGS[close[0]].name}?" if close else ""))
    return _SPELLINGS[spelling]
