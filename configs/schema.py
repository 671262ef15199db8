"""Every setting, declared once. Flags, files, /set, the settings form and the reference derive from this."""

import copy
import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from tokenglass.configs import documents, forms
from tokenglass.configs.errors import InputError
from tokenglass.configs.origins import Origin
from tokenglass.configs.spec import Bounds, Group, Spec, setting

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
Advice = Mapping[str, tuple[Any, str]]  # by setting: the value that a model recommends, and its origin

MAX_TOKENS = 1 << 24  # tokens: above any context, and far inside the 32-bit counts of llama.cpp
DEFAULT: Any = ...  # as a value for `changed`: as if the setting had never been given


class _WithOrigins:
    """Holds what is known of where the values came from. These are no fields, so equality ignores them."""

    __slots__ = ("origins", "takes_saved")
    origins: dict[str, str]  # the origin's label of each value that was given
    # Whether what the user saved for a model applies. Only the user's own settings take that: not a program's, a
    # reference's or a replay's.
    takes_saved: bool

    def __new__(cls, **values: Any) -> Any:
        # Only here can a value that was passed be told from a default: `__post_init__` sees both alike.
        instance = super().__new__(cls)
        object.__setattr__(instance, "origins", dict.fromkeys(values, Origin.GIVEN.value))
        object.__setattr__(instance, "takes_saved", False)
        return instance

    def __getstate__(self) -> object:
        return vars(self), self.origins, self.takes_saved

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, str], bool]) -> None:
        values, origins, takes_saved = state
        vars(self).update(values)
        self.origins.update(origins)
        object.__setattr__(self, "takes_saved", takes_saved)

    def with_saved(self, *, applied: bool) -> Self:
        settings = copy.copy(self)
        object.__setattr__(settings, "takes_saved", applied)
        return settings


@dataclass(frozen=True, kw_only=True)
class Settings(_WithOrigins):
    """A checked, immutable set of values. Text such as "0.2" or "off" becomes the setting's type."""

    # fmt: off
    # Model
    model: str | None = setting(
        default=None, group="Model", flags="-m --model",
        help="GGUF file, Hugging Face owner/repo[:quant], safetensors folder or Ollama name; with --url, the "
             "served name.")
    url: str | None = setting(
        default=None, group="Model", flags="--url",
        help="Use this OpenAI-compatible endpoint instead of a local model.")
    api_key_env: str = setting(
        default="TOKENGLASS_API_KEY", group="Model", flags="--api-key-env",
        help="Environment variable that holds the endpoint's key.")
    timeout: float = setting(
        default=120.0, group="Model", flags="--timeout", bounds=Bounds(above=0, maximum=86400),
        help="Seconds of silence before an endpoint counts as stalled.")
    model_defaults: bool = setting(
        default=True, group="Model", flags="--model-defaults",
        help="For a setting that is not given, use the value that you saved for the model or that its files "
             "recommend.")

    # Runtime
    context: int | None = setting(
        default=None, group="Runtime", flags="-c --ctx-size", bounds=Bounds(minimum=0, maximum=MAX_TOKENS),
        help="Context size in tokens; 0 is the trained length. Unset: it starts at 4096 and grows as needed.")
    threads: int | None = setting(
        default=None, group="Runtime", flags="-t --threads", bounds=Bounds(minimum=1, maximum=512),
        help="CPU threads. Unset: one per usable core, and fewer while other programs need the cores.")
    threads_batch: int | None = setting(
        default=None, group="Runtime", flags="-tb --threads-batch", bounds=Bounds(minimum=1, maximum=512),
        help="CPU threads for a prompt, a draft, an image or an embedding. Unset: as -t.")
    batch: int | None = setting(
        default=None, group="Runtime", flags="-b --batch-size", bounds=Bounds(minimum=1, maximum=MAX_TOKENS),
        help="Most tokens in one call to llama.cpp. Unset: 512, or the micro-batch if larger.")
    ubatch: int | None = setting(
        default=None, group="Runtime", flags="-ub --ubatch-size", bounds=Bounds(minimum=1, maximum=MAX_TOKENS),
        help="Micro-batch: most tokens in one graph. Unset: 512, or the batch if smaller.")
    flash_attn: Literal["auto", "on", "off"] = setting(
        default="auto", group="Runtime", flags="-fa --flash-attn",
        help="Flash attention.")
    cache_type_k: CacheType = setting(
        default="f16", group="Runtime", flags="-ctk --cache-type-k",
        help="Type of the cached keys.")
    cache_type_v: CacheType = setting(
        default="f16", group="Runtime", flags="-ctv --cache-type-v",
        help="Type of the cached values. Quantised types need flash attention.")
    draft: Literal["lookup", "off"] = setting(
        default="lookup", group="Runtime", flags="--draft",
        help="lookup guesses the next tokens from earlier text in the context, and checks them in one batch.")
    model_draft: str | None = setting(
        default=None, group="Runtime", flags="-md --model-draft",
        help="A small model with the same vocabulary, to guess the next tokens where a lookup finds none.")
    reuse_context: bool = setting(
        default=True, group="Runtime", flags="--reuse-context",
        help="Keep the context and its cache between requests. Off gives each request a new one.")
    checkpoints: int = setting(
        default=8, group="Runtime", flags="--ctx-checkpoints --swa-checkpoints", bounds=Bounds(minimum=0, maximum=1024),
        help="Cache checkpoints to keep for recurrent, hybrid and sliding-window models; 0 is off.")
    swa_full: bool = setting(
        default=False, group="Runtime", flags="--swa-full",
        help="Give sliding-window layers a cache of the full context.")
    mmap: bool = setting(
        default=True, group="Runtime", flags="--mmap",
        help="Map the model file into memory. Off reads it whole.")
    mlock: bool = setting(
        default=False, group="Runtime", flags="--mlock",
        help="Keep the weights in RAM, never swapped out.")
    lora: tuple[str, ...] = setting(
        default=(), group="Runtime", flags="--lora --lora-scaled", form=forms.absolute_adapter,
        help="A LoRA adapter in GGUF, as FILE or FILE:SCALE. Repeatable.")
    override_kv: tuple[str, ...] = setting(
        default=(), group="Runtime", flags="--override-kv", form=forms.checked_by(forms.overrides),
        help="Replace a metadata value: KEY=TYPE:VALUE, where TYPE is int, float, bool or str. Repeatable.")
    mmproj: str | None = setting(
        default=None, group="Runtime", flags="--mmproj -mm",
        help="The projector for images, a GGUF file. Unset: the one beside the model or in its repository.")
    image_min_tokens: int | None = setting(
        default=None, group="Runtime", flags="--image-min-tokens", bounds=Bounds(minimum=1, maximum=1 << 16),
        help="Scale an image up to this many tokens, where the projector's size varies.")
    image_max_tokens: int | None = setting(
        default=None, group="Runtime", flags="--image-max-tokens", bounds=Bounds(minimum=1, maximum=1 << 16),
        help="Scale an image down to about this many tokens, where the projector's size varies.")
    resume_limit_mb: float = setting(
        default=2000.0, group="Runtime", flags="--resume-limit-mb", bounds=Bounds(minimum=0, maximum=1e7),
        help="Disk space for the KV caches of saved conversations, in MB; 0 keeps none.")
    rope_scaling: Literal["auto", "none", "linear", "yarn"] = setting(
        default="auto", group="Runtime", flags="--rope-scaling",
        help="How RoPE is scaled; auto is the model's own way.")
    rope_scale: float | None = setting(
        default=None, group="Runtime", flags="--rope-scale", bounds=Bounds(above=0, maximum=1e6),
        help="Stretch the context by this factor: the inverse of --rope-freq-scale.")
    rope_freq_base: float | None = setting(
        default=None, group="Runtime", flags="--rope-freq-base", bounds=Bounds(minimum=0, maximum=1e12),
        help="RoPE base frequency. Unset or 0: the model's.")
    rope_freq_scale: float | None = setting(
        default=None, group="Runtime", flags="--rope-freq-scale", bounds=Bounds(minimum=0, maximum=1e6),
        help="RoPE frequency scale. Unset or 0: the model's.")
    yarn_orig_ctx: int | None = setting(
        default=None, group="Runtime", flags="--yarn-orig-ctx", bounds=Bounds(minimum=0, maximum=MAX_TOKENS),
        help="YaRN: the context that the model was trained on. Unset or 0: the model's.")
    yarn_ext_factor: float | None = setting(
        default=None, group="Runtime", flags="--yarn-ext-factor", bounds=Bounds(minimum=-1, maximum=1e3),
        help="YaRN: the share of extrapolation; 0 is pure interpolation. Unset or -1: the model's.")
    yarn_attn_factor: float | None = setting(
        default=None, group="Runtime", flags="--yarn-attn-factor", bounds=Bounds(minimum=-1, maximum=1e3),
        help="YaRN: scale of the attention. Unset or -1: the model's.")
    yarn_beta_fast: float | None = setting(
        default=None, group="Runtime", flags="--yarn-beta-fast", bounds=Bounds(minimum=-1, maximum=1e6),
        help="YaRN: low correction dimension. Unset or -1: the model's.")
    yarn_beta_slow: float | None = setting(
        default=None, group="Runtime", flags="--yarn-beta-slow", bounds=Bounds(minimum=-1, maximum=1e6),
        help="YaRN: high correction dimension. Unset or -1: the model's.")

    # Offload
    gpu_layers: int | Literal["auto", "all"] = setting(
        default="auto", group="Offload", flags="-ngl --n-gpu-layers --gpu-layers",
        bounds=Bounds(minimum=-1, maximum=MAX_TOKENS),
        help="Layers to offload: a number, all (or -1), or auto for as many as fit.")
    device: str | None = setting(
        default=None, group="Offload", flags="-dev --device",
        help="Devices to use, comma-separated, as `tokenglass devices` names them; none keeps all work on the CPU.")
    tensor_split: str | None = setting(
        default=None, group="Offload", flags="-ts --tensor-split",
        help="Each device's share of the layers, such as 3,1. Unset: by free memory.")
    rpc: str | None = setting(
        default=None, group="Offload", flags="--rpc",
        help="RPC servers to offload to: host:port, comma-separated.")
    cpu_moe: bool = setting(
        default=False, group="Offload", flags="--cpu-moe -cmoe",
        help="Keep the weights of all experts on the CPU.")
    n_cpu_moe: int = setting(
        default=0, group="Offload", flags="-ncmoe --n-cpu-moe", bounds=Bounds(minimum=0, maximum=4096),
        help="Keep the experts of the first N layers on the CPU.")
    override_tensor: tuple[str, ...] = setting(
        default=(), group="Offload", flags="-ot --override-tensor", form=forms.checked_by(forms.placements),
        help="Put the tensors that a regular expression finds on a device: PATTERN=DEVICE. Repeatable.")
    kv_offload: bool = setting(
        default=True, group="Offload", flags="--kv-offload -kvo/-nkvo",
        help="Keep each offloaded layer's cache on its device. Off keeps the whole cache on the CPU.")
    mmproj_offload: bool = setting(
        default=True, group="Offload", flags="--mmproj-offload",
        help="Run the projector on the model's first device. Off keeps it on the CPU.")

    # Sampling
    temperature: float = setting(
        default=0.7, group="Sampling", flags="--temp --temperature", bounds=Bounds(minimum=0, maximum=100),
        help="Temperature; 0 is greedy.")
    top_k: int = setting(
        default=40, group="Sampling", flags="--top-k", bounds=Bounds(minimum=0, maximum=MAX_TOKENS),
        help="Keep the k likeliest tokens; 0 is off.")
    top_p: float = setting(
        default=0.95, group="Sampling", flags="--top-p", bounds=Bounds(minimum=0, maximum=1),
        help="Keep the likeliest tokens that add up to p; 1 is off.")
    min_p: float = setting(
        default=0.05, group="Sampling", flags="--min-p", bounds=Bounds(minimum=0, maximum=1),
        help="Drop tokens under this share of the likeliest one; 0 is off.")
    typical: float = setting(
        default=1.0, group="Sampling", flags="--typical --typical-p", bounds=Bounds(minimum=0, maximum=1),
        help="Keep the tokens whose surprise is nearest the entropy, until they add up to p; 1 is off.")
    top_n_sigma: float = setting(
        default=-1.0, group="Sampling", flags="--top-n-sigma --top-nsigma", bounds=Bounds(minimum=-1, maximum=100),
        help="Keep the logits within n standard deviations of the largest; 0 or less is off.")
    xtc_probability: float = setting(
        default=0.0, group="Sampling", flags="--xtc-probability", bounds=Bounds(minimum=0, maximum=1),
        help="Chance that XTC removes all but the least likely of the tokens above its threshold; 0 is off.")
    xtc_threshold: float = setting(
        default=0.1, group="Sampling", flags="--xtc-threshold", bounds=Bounds(minimum=0, maximum=1),
        help="Probability from which XTC removes tokens; above 0.5 is off.")
    logit_bias: tuple[str, ...] = setting(
        default=(), group="Sampling", flags="--logit-bias -l", form=forms.checked_by(forms.biases),
        help="Add to a token's logit: ID+BIAS or ID-BIAS; ID-inf bans it. Repeatable.")
    repeat_penalty: float = setting(
        default=1.0, group="Sampling", flags="--repeat-penalty", bounds=Bounds(minimum=0.01, maximum=100),
        help="Scale down the logits of recent tokens; 1 is off.")
    repeat_last_n: int = setting(
        default=64, group="Sampling", flags="--repeat-last-n", bounds=Bounds(minimum=-1, maximum=MAX_TOKENS),
        help="Window of the repeat, presence and frequency penalties; 0 is off, -1 the whole context.")
    presence_penalty: float = setting(
        default=0.0, group="Sampling", flags="--presence-penalty", bounds=Bounds(minimum=-100, maximum=100),
        help="Subtracted from the logit of each token in the window.")
    frequency_penalty: float = setting(
        default=0.0, group="Sampling", flags="--frequency-penalty", bounds=Bounds(minimum=-100, maximum=100),
        help="Subtracted once per occurrence in the window.")
    dry_multiplier: float = setting(
        default=0.0, group="Sampling", flags="--dry-multiplier", bounds=Bounds(minimum=0, maximum=100),
        help="DRY penalty on tokens that extend a repeated sequence; 0 is off.")
    dry_base: float = setting(
        default=1.75, group="Sampling", flags="--dry-base", bounds=Bounds(minimum=1, maximum=100),
        help="Growth of DRY per further token.")
    dry_allowed_length: int = setting(
        default=2, group="Sampling", flags="--dry-allowed-length", bounds=Bounds(minimum=1, maximum=MAX_TOKENS),
        help="Length of repeat at which DRY starts.")
    dry_penalty_last_n: int = setting(
        default=-1, group="Sampling", flags="--dry-penalty-last-n", bounds=Bounds(minimum=-1, maximum=MAX_TOKENS),
        help="Window of DRY; 0 is off, -1 the whole context.")
    seed: int | None = setting(
        default=None, group="Sampling", flags="-s --seed", bounds=Bounds(minimum=-1, maximum=2**32 - 2),
        help="Seed. Unset or -1: a random one, which is reported.")
    max_tokens: int = setting(
        default=-1, group="Sampling", flags="-n --n-predict --max-tokens",
        bounds=Bounds(minimum=-1, maximum=MAX_TOKENS),
        help="Most tokens in a reply; -1 is until the context is full.")
    stop: tuple[str, ...] = setting(
        default=(), group="Sampling", flags="--stop",
        help="End the reply before this text. Repeatable.")
    ignore_eos: bool = setting(
        default=False, group="Sampling", flags="--ignore-eos",
        help="Never sample an end-of-generation token.")
    stop_loops: bool = setting(
        default=True, group="Sampling", flags="--stop-loops",
        help="Stop a reply that is stuck in a loop, except with --ignore-eos, or with -n and a schema or grammar.")

    # Prompt
    system: str | None = setting(
        default=None, group="Prompt", flags="-sys --system",
        help="System prompt.")
    raw: bool = setting(
        default=False, group="Prompt", flags="--raw",
        help="Continue the text as it is, with no chat template.")
    special: bool = setting(
        default=False, group="Prompt", flags="--special",
        help="With --raw, read special-token text as those tokens.")
    template: str | None = setting(
        default=None, group="Prompt", flags="--chat-template-file --template",
        help="A Jinja file or a tokenizer_config.json, whose chat template replaces the model's.")
    thinking: Literal["auto", "on", "off"] = setting(
        default="auto", group="Prompt", flags="--thinking",
        help="Turn reasoning on or off, by whichever variable the template reads; auto leaves it to the template.")
    reasoning_effort: str | None = setting(
        default=None, group="Prompt", flags="--reasoning-effort",
        help="How hard to reason, in the template's own words, such as low, medium or high.")
    reasoning_budget: int = setting(
        default=-1, group="Prompt", flags="--reasoning-budget", bounds=Bounds(minimum=-1, maximum=MAX_TOKENS),
        help="Most tokens of reasoning, after which it is closed and the answer begins; -1 is no limit.")
    chat_template_kwargs: str | None = setting(
        default=None, group="Prompt", flags="--chat-template-kwargs", form=forms.checked_by(forms.variables),
        help="Variables for the chat template, as a JSON object.")
    tools: str | None = setting(
        default=None, group="Prompt", flags="--tools", form=documents.tools,
        help="Tools to offer: a JSON file with OpenAI's array, or that JSON itself. You give their results.")
    tool_choice: str = setting(
        default="auto", group="Prompt", flags="--tool-choice",
        help="auto lets the model choose; none hides the tools; required, or a tool's name, forces a call.")
    json_schema: str | None = setting(
        default=None, group="Prompt", flags="-j --json-schema -jf --json-schema-file", form=documents.schema,
        help="Make the answer JSON that fits this schema: a file, or the schema itself.")
    grammar: str | None = setting(
        default=None, group="Prompt", flags="--grammar-file --grammar", form=documents.grammar,
        help="Make the answer follow this GBNF or Lark grammar: a file, or the grammar itself.")

    # Recording
    watch: Literal["auto", "off", "embeddings", "layers"] = setting(
        default="auto", group="Recording", flags="--watch",
        help="What to read back from the running model: its input (embeddings), also each layer's norm (layers), or "
             "nothing. auto reads the input at every step where that is cheap, and otherwise only at the start.")
    trace: bool = setting(
        default=True, group="Recording", flags="--trace",
        help="Record each reply to a trace file.")
    trace_limit_mb: float = setting(
        default=200.0, group="Recording", flags="--trace-limit-mb", bounds=Bounds(above=0, maximum=1e6),
        help="Total size of the traces, in MB. Beyond it, the oldest clean ones are deleted first.")

    # Interface
    model_folders: tuple[str, ...] = setting(
        default=(), group="Interface", flags="--model-folder",
        help="A folder whose GGUF files the model picker and `models` list. Repeatable.")
    theme: Literal["dark", "light"] = setting(
        default="dark", group="Interface", flags="--theme",
        help="Colours of the chat.")
    # fmt: on

    def __post_init__(self) -> None:
        for name, spec in SPECS.items():
            checked = spec.check(getattr(self, name))
            object.__setattr__(self, name, checked)

    def changed(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> "Settings":
        """A copy with other values. Keys are setting names or their flags' spellings."""
        return self.taking({**(values or {}), **more}, Origin.GIVEN)

    def taking(self, values: Mapping[str, Any], origin: str) -> "Settings":
        """`changed`, with the origin of the values: an `Origin`, or a label such as a preset's."""
        by_name = {find(key).name: value for key, value in values.items()}
        settings = copy.copy(self)
        for name, value in by_name.items():
            if value is DEFAULT:
                object.__setattr__(settings, name, SPECS[name].default)
                settings.origins.pop(name, None)
            else:
                object.__setattr__(settings, name, SPECS[name].check(value))
                settings.origins[name] = str(origin)
        return settings

    def advised(self, advice: Advice) -> "Settings":
        """These settings, with the model's own values for those that were not given.

        What the user saved for the model also overrules what they saved for every model.
        """
        if not self.model_defaults:
            return self
        settings = self
        for name, (value, origin) in advice.items():
            overrules = origin == Origin.SAVED_FOR_MODEL and self.comes_from(name, Origin.USER_FILE)
            if name in SPECS and (name not in self.origins or overrules):
                settings = settings.taking({name: value}, origin)
        return settings

    def origin(self, name: str) -> str:
        """The label of the place that a value came from, to show or to store."""
        return self.origins.get(name, Origin.DEFAULT.value)

    def comes_from(self, name: str, *origins: Origin) -> bool:
        """Whether a value came from one of these kinds of place."""
        return Origin.of(self.origin(name)) in origins

    def values(self, *groups: Group) -> dict[str, Any]:
        """The value of each setting in these groups, or of every setting if none is named."""
        return {name: getattr(self, name) for name, spec in SPECS.items() if not groups or spec.group in groups}


SPECS = {
    field.name: Spec(name=field.name, type=field.type, default=field.default, **field.metadata)
    for field in dataclasses.fields(Settings)
}

# These change what the model computes, on purpose. So a reference shares them, and they are tried apart.
ADAPTING = ("lora", "override_kv", *(name for name in SPECS if name.startswith(("rope_", "yarn_"))))
# These decide how an image is encoded.
VISION_SETTINGS = ("mmproj", "image_min_tokens", "image_max_tokens", "mmproj_offload")
THREADS = ("threads", "threads_batch")
# These are right only for the model that they were chosen for.
MODEL_BOUND = ("raw", "special", "template", "mmproj", "model_draft", *ADAPTING)


def adapted(settings: Settings) -> list[str]:
    """The names of the `ADAPTING` settings that are not at their defaults."""
    return [name for name in ADAPTING if getattr(settings, name) != SPECS[name].default]


def context_stretch(settings: Settings) -> float:
    """How many times its trained length the settings ask the model to reach."""
    if settings.rope_scaling == "none":
        return 1
    if settings.rope_scale:
        return settings.rope_scale
    if settings.rope_freq_scale:
        return 1 / settings.rope_freq_scale
    return 1.0


def named(*keys: str) -> list[str]:
    """The names of the settings that have these names or are in these groups."""
    return [name for name, spec in SPECS.items() if name in keys or spec.group in keys]


def find(key: str) -> Spec:
    """The setting with this name or flag, such as `temperature`, `temp` or `--temp`."""
    spelling = _plain_spelling(key)
    if spelling in _SPECS_BY_SPELLING:
        return _SPECS_BY_SPELLING[spelling]
    message = f"unknown setting {key!r}"
    closest = difflib.get_close_matches(spelling, _SPECS_BY_SPELLING, n=1)
    if closest:
        message += f"; did you mean {_SPECS_BY_SPELLING[closest[0]].name}?"
    raise InputError(message)


def _plain_spelling(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _specs_by_spelling() -> dict[str, Spec]:
    """Each setting under its name and under each of its flags, leaving out the half of a pair that turns it off."""
    specs = {}
    for spec in SPECS.values():
        for key in (spec.name, *spec.flags):
            turns_on, _, _ = key.partition("/")
            specs[_plain_spelling(turns_on)] = spec
    return specs


_SPECS_BY_SPELLING = _specs_by_spelling()
