"""The settings that a model's makers recommend: in its GGUF, its generation_config.json and its Ollama manifest."""

from dataclasses import dataclass, field
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings, read_text
from tokenglass.configs.origins import Origin
from tokenglass.engine.models.checkpoint import read_json
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.sources import converted, ollama


def _names(same: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in f"temperature top_k top_p min_p {same}".split()} | renamed


_PENALTIES, _XTC = "presence_penalty frequency_penalty", "xtc_probability xtc_threshold"
_GENERATION = _names(_PENALTIES, typical_p="typical", repetition_penalty="repeat_penalty", stop_strings="stop")
_GGUF = _names(_XTC, temp="temperature", penalty_last_n="repeat_last_n", penalty_repeat="repeat_penalty")
_OLLAMA = _names(f"{_PENALTIES} repeat_penalty repeat_last_n seed stop", typical_p="typical", num_predict="max_tokens")
_OLLAMA |= {"num_ctx": "context", "num_batch": "batch", "num_thread": "threads", "num_gpu": "gpu_layers"}
_OLLAMA |= {"use_mmap": "mmap", "use_mlock": "mlock"}
_UNAPPLIED = {
    "template": "its template, which is in Go's syntax, so the GGUF's own is used",
    "messages": "its example messages",
    "projector": "its vision projector",
}


@dataclass
class Recommended:
    values: dict[str, tuple[Any, str]] = field(default_factory=dict)  # each setting's value and origin
    notices: list[str] = field(default_factory=list)  # what could not be followed

    def unfollowed(self, settings: Settings) -> list[str]:
        """The notices for these settings. Without its adapter, a fine-tune is its base model."""
        left = [file for file in self.values.get("lora", [()])[0] if file not in settings.lora]
        cause = "--lora replaces it" if settings.model_defaults else "--no-model-defaults leaves it out"
        adapter = [f"The model's own adapter is not applied: {cause}. It is {file}." for file in left]
        return adapter + self.notices * settings.model_defaults

    def take(self, table: dict[str, Any], names: dict[str, str], origin: str) -> None:
        left = []
        for key, value in table.items():
            value = float(f"{value:.6g}") if isinstance(value, float) else value  # a GGUF holds 0.6 as 0.60000002
            value = 0 if key == "top_k" and value == -1 else value  # vLLM's way to say off
            try:
                self.values[names[key]] = SPECS[names[key]].check(value), origin
            except (KeyError, InputError):
                left += [f"{key} = {value!r:.40}"] if value else []
        if left:
            self.notices.append(f"Not applied from {origin}: {', '.join(left)}.")


def recommended(spec: str, header: Header) -> Recommended:
    """Later sources win."""
    found, name = Recommended(), Origin.GENERATION_CONFIG.value
    try:
        table = converted.record(header.path).get("generation") or read_json(header.path.with_name(name))
        greedy = {"temperature": 0} if table.get("do_sample") is False else {}
        found.take({k: v for k, v in table.items() if k in _GENERATION and v is not None}, _GENERATION, name)
    except InputError as error:
        greedy = {}
        found.notices.append(f"The model's sampling advice is not used: {error}.")
    prefix = "general.sampling."
    own = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    found.take(own, _GGUF, Origin.GGUF_SAMPLING.value)
    found.take(greedy, _GENERATION, name)  # llama.cpp's converter copies a temperature that this makes void
    if (model := ollama.named(spec)) and model.weights == header.path:
        _from_ollama(model, found)
    return found


def _from_ollama(model: ollama.Manifest, found: Recommended) -> None:
    for kind in ("params", "system"):
        try:
            for file in model.files(kind):
                if kind == "params":
                    found.take(read_json(file), _OLLAMA, Origin.OLLAMA_PARAMETERS.value)
                else:
                    found.values["system"] = read_text(file), Origin.OLLAMA_SYSTEM.value
        except InputError as error:
            found.notices.append(f"Not applied from Ollama's {model.name}: its {kind} layer ({error}).")
    if adapters := model.files("adapter"):
        found.values["lora"] = tuple(map(str, adapters)), Origin.OLLAMA_ADAPTER.value
    others = [kind for kind in model.layers if kind not in ("model", "params", "system", "adapter", "license")]
    if others:
        listed = "; ".join(_UNAPPLIED.get(kind, f"its {kind} layer") for kind in others)
        found.notices.append(f"Not applied from Ollama's {model.name}: {listed}.")
