"""Every setting, declared once. Flags, files, /set, the settings form and the reference derive from this."""

import copy as copying
import dataclasses
import difflib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from tokenglass.configs import documents, forms
from tokenglass.configs.errors import InputError
from tokenglass.configs.origins import Origin

Group = Literal["Model", "Runtime", "Offload", "Sampling", "Prompt", "Recording", "Interface"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
MOST = 1 << 24  # tokens: above any context, and far inside the 32-bit counts of llama.cpp


DEFAULT: Any = ...  # as a value for `changed`: as if the setting had never been given
Advice = Mapping[str, tuple[Any, str]]  # a model's own value for each setting, and where that stands


def _setting(
    default: Any, group: Group, flags: str, help: str, *, form: Callable[[str], str] | None = None, **bounds: float
) -> Any:
    declared = {"group": group, "flags": tuple(flags.split()), "help": help, "bounds": tuple(bounds.items())}
    return dataclasses.field(default=default, metadata={**declared, "form": form})


class _Sourced:
    """`origins` says where each value that was given came from. It is no field, so equality ignores it."""

    __slots__ = ("origins",)
    origins: dict[str, str]

    def __new__(cls, **values: Any) -> Any:
        object.__setattr__(self := super().__new__(cls), "origins", dict.fromkeys(values, Origin.GIVEN.value))
        return self

    def __getstate__(self) -> object:
        return vars(self), self.origins

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, str]]) -> None:
        vars(self).update(state[0])
        self.origins.update(state[1])


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings(_Sourced):
    """A checked, immutable set of values. Text such as "0.2" or "off" becomes the setting's type."""

    model: str | None = _setting(None, "Model", "-m --model",
        "GGUF file, Hugging Face owner/repo[:quant], safetensors folder or Ollama name; with --url, the served name.")
    url: str | None = _setting(None, "Model", "--url", "Use this OpenAI-compatible endpoint instead of a local model.")
    api_key_env: str = _setting("TOKENGLASS_API_KEY", "Model", "--api-key-env",
        "Environment variable that holds the endpoint's key.")
    timeout: float = _setting(120.0, "Model", "--timeout", "Seconds of silence before an endpoint counts as stalled.",
        gt=0, le=86400)
    model_defaults: bool = _setting(True, "Model", "--model-defaults",
        "Where a setting is not given, follow the model: its GGUF, generation_config.json or Ollama manifest.")

    context: int | None = _setting(None, "Runtime", "-c --ctx-size",
        "Context in tokens; 0 is the trained length. Unset: it grows from 4096 to that, while memory allows.",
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
    model_draft: str | None = _setting(None, "Runtime", "-md --model-draft",
        "A small model with the same vocabulary, to draft where a lookup finds nothing. Named as for -m.")
    reuse_context: bool = _setting(True, "Runtime", "--reuse-context",
        "Keep the context and its cache between requests. Off gives each request a new one.")
    checkpoints: int = _setting(8, "Runtime", "--ctx-checkpoints --swa-checkpoints",
        "States kept at turn boundaries, for recurrent, hybrid and sliding-window models; 0 is off.", ge=0, le=1024)
    swa_full: bool = _setting(False, "Runtime", "--swa-full", "Give sliding-window layers a cache of the full context.")
    mmap: bool = _setting(True, "Runtime", "--mmap", "Map the model file into memory. Off reads it whole.")
    mlock: bool = _setting(False, "Runtime", "--mlock", "Keep the weights in RAM, never swapped out.")
    lora: tuple[str, ...] = _setting((), "Runtime", "--lora --lora-scaled",
        "A LoRA adapter in GGUF, as FILE or FILE:SCALE. Repeatable.", form=forms.lasting_adapter)
    override_kv: tuple[str, ...] = _setting((), "Runtime", "--override-kv",
        "Replace a metadata value: KEY=TYPE:VALUE, where TYPE is int, float, bool or str. Repeatable.",
        form=forms.kept_if(forms.overrides))
    mmproj: str | None = _setting(None, "Runtime", "--mmproj -mm",
        "The projector for images, a GGUF file. Unset: the one beside the model or in its repository.")
    image_min_tokens: int | None = _setting(None, "Runtime", "--image-min-tokens",
        "Scale an image up to this many tokens, where the projector's size varies.", ge=1, le=1 << 16)
    image_max_tokens: int | None = _setting(None, "Runtime", "--image-max-tokens",
        "Scale an image down to about this many tokens, where the projector's size varies.", ge=1, le=1 << 16)
    resume_limit_mb: float = _setting(2000.0, "Runtime", "--resume-limit-mb",
        "Disk space for what lets saved conversations resume quickly, in MB; 0 keeps nothing.", ge=0, le=1e7)
    rope_scaling: Literal["auto", "none", "linear", "yarn"] = _setting("auto", "Runtime", "--rope-scaling",
        "How RoPE is scaled; auto is the model's own way.")
    rope_scale: float | None = _setting(None, "Runtime", "--rope-scale",
        "Stretch the context by this factor: the inverse of --rope-freq-scale.", gt=0, le=1e6)
    rope_freq_base: float | None = _setting(None, "Runtime", "--rope-freq-base",
        "RoPE base frequency. Unset or 0: the model's.", ge=0, le=1e12)
    rope_freq_scale: float | None = _setting(None, "Runtime", "--rope-freq-scale",
        "RoPE frequency scale. Unset or 0: the model's.", ge=0, le=1e6)
    yarn_orig_ctx: int | None = _setting(None, "Runtime", "--yarn-orig-ctx",
        "YaRN: the context that the model was trained on. Unset or 0: the model's.", ge=0, le=MOST)
    yarn_ext_factor: float | None = _setting(None, "Runtime", "--yarn-ext-factor",
        "YaRN: the share of extrapolation; 0 is pure interpolation. Unset or -1: the model's.", ge=-1, le=1e3)
    yarn_attn_factor: float | None = _setting(None, "Runtime", "--yarn-attn-factor",
        "YaRN: scale of the attention. Unset or -1: the model's.", ge=-1, le=1e3)
    yarn_beta_fast: float | None = _setting(None, "Runtime", "--yarn-beta-fast",
        "YaRN: low correction dimension. Unset or -1: the model's.", ge=-1, le=1e6)
    yarn_beta_slow: float | None = _setting(None, "Runtime", "--yarn-beta-slow",
        "YaRN: high correction dimension. Unset or -1: the model's.", ge=-1, le=1e6)

    gpu_layers: int | Literal["auto", "all"] = _setting("auto", "Offload", "-ngl --n-gpu-layers --gpu-layers",
        "Layers to offload: a number, all (or -1), or auto for as many as fit.", ge=-1, le=MOST)
    device: str | None = _setting(None, "Offload", "-dev --device",
        "Devices to use, comma-separated, as `tokenglass devices` names them; none keeps all work on the CPU.")
    tensor_split: str | None = _setting(None, "Offload", "-ts --tensor-split",
        "Each device's share of the layers, such as 3,1. Unset: by free memory.")
    rpc: str | None = _setting(None, "Offload", "--rpc", "RPC servers to offload to: host:port, comma-separated.")
    cpu_moe: bool = _setting(False, "Offload", "--cpu-moe -cmoe", "Keep the weights of all experts on the CPU.")
    n_cpu_moe: int = _setting(0, "Offload", "-ncmoe --n-cpu-moe",
        "Keep the experts of the first N layers on the CPU.", ge=0, le=4096)
    override_tensor: tuple[str, ...] = _setting((), "Offload", "-ot --override-tensor",
        "Put the tensors that a regular expression finds on a device: PATTERN=DEVICE. Repeatable.",
        form=forms.kept_if(forms.placements))
    kv_offload: bool = _setting(True, "Offload", "--kv-offload -kvo/-nkvo",
        "Keep each offloaded layer's cache on its device. Off keeps the whole cache on the CPU.")
    mmproj_offload: bool = _setting(True, "Offload", "--mmproj-offload",
        "Run the projector on the model's first device. Off keeps it on the CPU.")

    temperature: float = _setting(0.7, "Sampling", "--temp --temperature", "Temperature; 0 is greedy.", ge=0, le=100)
    top_k: int = _setting(40, "Sampling", "--top-k", "Keep the k likeliest tokens; 0 is off.", ge=0, le=MOST)
    top_p: float = _setting(0.95, "Sampling", "--top-p",
        "Keep the likeliest tokens that add up to p; 1 is off.", ge=0, le=1)
    min_p: float = _setting(0.05, "Sampling", "--min-p",
        "Drop tokens under this share of the likeliest one; 0 is off.", ge=0, le=1)
    typical: float = _setting(1.0, "Sampling", "--typical --typical-p",
        "Keep the tokens whose surprise is nearest the entropy, until they add up to p; 1 is off.", ge=0, le=1)
    top_n_sigma: float = _setting(-1.0, "Sampling", "--top-n-sigma --top-nsigma",
        "Keep the logits within n standard deviations of the largest; 0 or less is off.", ge=-1, le=100)
    xtc_probability: float = _setting(0.0, "Sampling", "--xtc-probability",
        "Chance that XTC removes all but the least likely of the tokens above its threshold; 0 is off.", ge=0, le=1)
    xtc_threshold: float = _setting(0.1, "Sampling", "--xtc-threshold",
        "Probability from which XTC removes tokens; above 0.5 is off.", ge=0, le=1)
    logit_bias: tuple[str, ...] = _setting((), "Sampling", "--logit-bias -l",
        "Add to a token's logit: ID+BIAS or ID-BIAS; ID-inf bans it. Repeatable.", form=forms.kept_if(forms.biases))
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
        "End a runaway loop early. Off under --ignore-eos, and under a schema or grammar that -n bounds.")

    system: str | None = _setting(None, "Prompt", "-sys --system", "System prompt.")
    raw: bool = _setting(False, "Prompt", "--raw", "Continue the text as it is, with no chat template.")
    special: bool = _setting(False, "Prompt", "--special", "With --raw, read special-token text as those tokens.")
    template: str | None = _setting(None, "Prompt", "--chat-template-file --template",
        "A Jinja file or a tokenizer_config.json, whose chat template replaces the model's.")
    thinking: Literal["auto", "on", "off"] = _setting("auto", "Prompt", "--thinking",
        "Turn reasoning on or off, by whichever variable the template reads; auto leaves it to the template.")
    reasoning_effort: str | None = _setting(None, "Prompt", "--reasoning-effort",
        "How hard to reason, in the template's own words, such as low, medium or high.")
    reasoning_budget: int = _setting(-1, "Prompt", "--reasoning-budget",
        "Most tokens of reasoning, after which it is closed and the answer begins; -1 is no limit.", ge=-1, le=MOST)
    chat_template_kwargs: str | None = _setting(None, "Prompt", "--chat-template-kwargs",
        "Variables for the chat template, as a JSON object.", form=forms.kept_if(forms.variables))
    tools: str | None = _setting(None, "Prompt", "--tools",
        "Tools to offer: a JSON file with OpenAI's array, or that JSON itself. None of them is run.",
        form=documents.tools)
    tool_choice: str = _setting("auto", "Prompt", "--tool-choice",
        "auto; none hides the tools; required makes the model call one; a tool's name makes it call that one.")
    json_schema: str | None = _setting(None, "Prompt", "-j --json-schema -jf --json-schema-file",
        "Make the answer JSON that fits this schema: a file, or the schema itself.", form=documents.schema)
    grammar: str | None = _setting(None, "Prompt", "--grammar-file --grammar",
        "Make the answer follow this GBNF or Lark grammar: a file, or the grammar itself.", form=documents.grammar)

    watch: Literal["auto", "off", "embeddings", "layers"] = _setting("auto", "Recording", "--watch",
        "What to read from the graph. auto is embeddings; where that is not nearly free, only up to the first step.")
    trace: bool = _setting(True, "Recording", "--trace", "Record each reply to a trace file.")
    trace_limit_mb: float = _setting(200.0, "Recording", "--trace-limit-mb",
        "Total size of the traces, in MB. Beyond it, the oldest clean ones are deleted first.", gt=0, le=1e6)

    model_folders: tuple[str, ...] = _setting((), "Interface", "--model-folder",
        "A folder whose GGUF files the model picker and `models` list. Repeatable.")
    theme: Literal["dark", "light"] = _setting("dark", "Interface", "--theme", "Colours of the chat.")
# fmt: on

    def __post_init__(self) -> None:
        for name, spec in SPECS.items():
            object.__setattr__(self, name, spec.check(getattr(self, name)))

    def changed(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> "Settings":
        """A copy with other values. Keys are setting names or their flags' spellings."""
        return self.taking({**(values or {}), **more}, Origin.GIVEN.value)

    def taking(self, values: Mapping[str, Any], origin: str) -> "Settings":
        """`changed`, with a word on where the values come from."""
        new = {find(key).name: value for key, value in values.items()}
        origins = self.origins | dict.fromkeys(new, str(origin))
        origins = {name: place for name, place in origins.items() if new.get(name) is not DEFAULT}
        copy = copying.copy(self)
        vars(copy).update({n: SPECS[n].check(value) if n in origins else SPECS[n].default for n, value in new.items()})
        object.__setattr__(copy, "origins", origins)
        return copy

    def advised(self, advice: Advice) -> "Settings":
        """With the model's own values for the settings that were not given."""
        settings = self
        for name, (value, origin) in advice.items() if self.model_defaults else ():
            if name in SPECS and name not in self.origins:
                settings = settings.taking({name: value}, origin)
        return settings

    def origin(self, name: str) -> str:
        """The label of the place that a value came from, to show or to store."""
        return self.origins.get(name, Origin.DEFAULT.value)

    def comes_from(self, name: str, *origins: Origin) -> bool:
        """Whether a value came from one of these kinds of place."""
        return Origin.of(self.origin(name)) in origins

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
    form: Callable[[str], str] | None = None  # checks a text that has a syntax, and gives it as it is to be kept

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def switches(self) -> dict[str, bool]:
        """The flags of a true-or-false setting, each with the value that it sets."""
        if self.type is not bool:
            return {}
        pairs = [flag.split("/") for flag in (f"{self.flags[0]}/--no-{self.flags[0][2:]}", *self.flags[1:])]
        return {flag: not index for pair in pairs for index, flag in enumerate(pair)}

    def as_flag(self, value: Any) -> str:
        """What to type to get this value."""
        if self.switches:
            return next(flag for flag, sets in self.switches.items() if sets == value)
        return " ".join(f"{self.flags[0]} {each}" for each in (value if isinstance(value, tuple) else [value]))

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
        if given is self.default:
            return given
        if self.form and isinstance(value, dict if self.default == () else dict | list):  # a table in a settings file
            value = json.dumps(value, default=str)
        elif self.form and value == "":
            return self.default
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
        if not (self.form and value):
            return value
        try:
            return tuple(map(self.form, value)) if isinstance(value, tuple) else self.form(value)
        except ValueError as error:
            raise InputError(f"{self.name} ({self.flags[0]}) {error}") from None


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
_SPELLINGS = {
    key.partition("/")[0].lstrip("-").replace("-", "_"): spec
    for spec in SPECS.values()
    for key in (spec.name, *spec.flags)
}
# These change what the model computes, on purpose. So a reference shares them, and they are tried apart.
ADAPTING = ("lora", "override_kv", *(name for name in SPECS if name.startswith(("rope_", "yarn_"))))
SEEING = ("mmproj", "image_min_tokens", "image_max_tokens", "mmproj_offload")
# These are right only for the model that they were chosen for.
MODEL_BOUND = ("raw", "special", "template", "mmproj", "model_draft", *ADAPTING)


def adapted(settings: Settings) -> list[str]:
    return [name for name in ADAPTING if getattr(settings, name) != SPECS[name].default]


def stretch(settings: Settings) -> float:
    """How many times its trained length the settings ask the model to reach."""
    return 1 if settings.rope_scaling == "none" else settings.rope_scale or 1 / (settings.rope_freq_scale or 1)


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
