"""The original checkpoint under transformers. This is a script, which `transformers_process.py` starts.

Each pass runs a batch of two copies of the tokens. The first is the model's own computation. In the second, every layer
is fed what llama.cpp fed it, so that a layer's error does not include those of the layers before.

There are two passes. The first is exact. The second rounds weights and activations as the GGUF's types do, which shows
how much of a difference quantisation explains.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tokenglass.diagnostics.compare.original.rounding import NO_ROUNDING, ModelRoundings, Rounding
from tokenglass.diagnostics.compare.original.tensor_names import TensorNames

# The two copies in a batch.
_UNFED = 0
_FED = 1

_WEIGHT_BLOCK = 32  # weights that share a scale
_ACTIVATION_LEVELS = 127  # llama.cpp rounds activations to 8 bits
_BLOCKS_AT_A_TIME = 1 << 15
_LOWEST_LOGPROB = -80


def _load_model(task: dict[str, Any]) -> Any:
    """Load the checkpoint in its stored type. One that only exists as a vision model is loaded as that."""
    config = transformers.AutoConfig.from_pretrained(task["checkpoint"], trust_remote_code=task["trusted"])
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    model_class = transformers.AutoModelForCausalLM
    if not is_causal_lm and hasattr(config, "vision_config"):
        model_class = transformers.AutoModelForImageTextToText
    model = model_class.from_pretrained(
        task["checkpoint"], dtype="auto", trust_remote_code=task["trusted"], attn_implementation="eager"
    )
    return model.eval()


def _round_in_place(values: Any, levels: float, block: int) -> None:
    """Round to the nearest of `levels` steps on each side of zero, with a scale for each `block` of values.

    Nothing is rounded if `levels` is zero, or if the rows are not made of whole blocks.
    """
    if not levels or values.shape[-1] % block != 0:
        return
    for blocks in values.view(-1, block).split(_BLOCKS_AT_A_TIME):
        step = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / levels
        blocks.div_(step).round_().mul_(step)


def _find_layers(model: Any, count: int) -> Any:
    """Find the text model's stack of layers, which each family names in its own way, by its length."""
    for name, module in model.named_modules():
        in_vision_tower = "vis" in name
        if isinstance(module, torch.nn.ModuleList) and not in_vision_tower and len(module) == count:
            return module
    raise ValueError(f"the original has no stack of {count} layers")


def _multiplies_by_a_matrix(module: Any) -> bool:
    weight = getattr(module, "weight", None)
    return getattr(weight, "ndim", 0) == 2 and not isinstance(module, torch.nn.Embedding)


def _hidden_states(layer_output: Any) -> Any:
    return layer_output[0] if isinstance(layer_output, tuple) else layer_output


class HookedModel:
    """A model with hooks that compute in float32, round as a GGUF does, record each layer and feed the next one.

    `layer_outputs` are llama.cpp's, by layer and position. Without them, no layer is fed.
    """

    def __init__(self, model: Any, task: dict[str, Any], layer_outputs: Any) -> None:
        self._model = model
        self._task = task
        self._layer_outputs = layer_outputs
        self._layers = _find_layers(model, task["layers"])
        by_gguf_name = {name: Rounding(*values) for name, values in task["roundings"].items()}
        roundings = ModelRoundings(by_gguf_name, TensorNames(task["architecture"], task["layers"]))
        self._embedding_rounding = roundings.embeddings
        self._roundings = {id(weight): roundings.of_parameter(name) for name, weight in model.named_parameters()}
        self._roundings[id(model.get_output_embeddings().weight)] = roundings.head
        self._rounds = False  # whether the pass in progress rounds
        self._states: list[Any] = []  # of the pass in progress: the first layer's input, then each layer's output
        self._hook_weights()
        self._hook_activations()

    def _hook_weights(self) -> None:
        """Have every weight used in float32, and rounded in a pass that rounds."""
        embeddings = self._model.get_input_embeddings()
        embeddings.register_forward_hook(self._round_embeddings)
        inside_layers: set[int] = set()
        for layer in self._layers:
            self._widen_during_forward(layer, list(layer.parameters()))
            inside_layers.update(id(module) for module in layer.modules())
        for module in self._model.modules():
            weights = list(module.parameters(recurse=False))
            if weights and module is not embeddings and id(module) not in inside_layers:
                self._widen_during_forward(module, weights)

    def _hook_activations(self) -> None:
        head = self._model.get_output_embeddings()
        head.register_forward_pre_hook(self._keep_scored_positions, prepend=True)
        for module in self._model.modules():
            if _multiplies_by_a_matrix(module):
                module.register_forward_pre_hook(self._round_activations)
        for layer in self._layers:
            layer.register_forward_hook(self._record_and_feed)
        self._layers[0].register_forward_pre_hook(self._record_first_input, with_kwargs=True)

    def _rounding(self, weight: Any) -> Rounding:
        if not self._rounds or weight.ndim <= 1:
            return NO_ROUNDING
        return self._roundings[id(weight)]

    def _widen_during_forward(self, module: Any, weights: list[Any]) -> None:
        """Hold these weights in float32 only while the module runs, so memory stays near the checkpoint's size."""
        stored: list[Any] = []

        def widen(*_: object) -> None:
            stored[:] = [weight.data for weight in weights]
            for weight in weights:
                levels, _block = self._rounding(weight)
                widened = weight.data.to(torch.float32, copy=levels > 0)
                _round_in_place(widened, levels, _WEIGHT_BLOCK)
                weight.data = widened

        def restore(*_: object) -> None:
            for weight, data in zip(weights, stored, strict=True):
                weight.data = data

        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)

    def _round_embeddings(self, _embeddings: object, _inputs: object, rows: Any) -> Any:
        """Widen and round only the rows that were looked up, and not the whole table."""
        widened = rows.to(torch.float32, copy=True)
        if self._rounds:
            _round_in_place(widened, self._embedding_rounding.weight_levels, _WEIGHT_BLOCK)
        return widened

    def _keep_scored_positions(self, _head: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (inputs[0][:, -self._task["scored"] :],)

    def _round_activations(self, module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        _levels, block = self._rounding(module.weight)
        if not block:
            return inputs
        activations = inputs[0].clone(memory_format=torch.contiguous_format)
        _round_in_place(activations, _ACTIVATION_LEVELS, block)
        return activations, *inputs[1:]

    def _record_first_input(self, _layer: object, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        hidden = inputs[0] if inputs else keywords["hidden_states"]
        self._states.append(hidden.clone())

    def _record_and_feed(self, _layer: object, _inputs: object, output: Any) -> None:
        """Record a layer's output, and then replace that of the fed copy with llama.cpp's."""
        hidden = _hidden_states(output)
        layer = len(self._states) - 1
        self._states.append(hidden.clone())
        if self._layer_outputs is not None and hidden.shape[1:] == self._layer_outputs.shape[1:]:
            hidden[_FED] = torch.from_numpy(np.array(self._layer_outputs[layer]))

    def _logits(self, batch: list[list[int]], *, rounds: bool) -> Any:
        self._rounds = rounds
        self._states = []
        return self._model(input_ids=torch.tensor(batch), use_cache=False).logits

    def run_pass(self, *, rounds: bool) -> tuple[Any, Any]:
        """Give the states, by copy, layer and position; and the log-probabilities, by copy and position."""
        ids = self._task["ids"]
        logits = self._logits([ids, ids], rounds=rounds)
        return torch.stack(self._states, dim=1), logits.float().log_softmax(-1)

    def lens(self, states: Any) -> Any:
        """Give the log-probabilities that the model's own norm and head make of each of these states.

        It runs one token for each state, and puts the states in place of the last layer's output. No pass can follow.
        """

        def replace_output(_layer: object, _inputs: object, output: Any) -> None:
            _hidden_states(output).copy_(states[:, None])

        self._layer_outputs = None
        self._layers[-1].register_forward_hook(replace_output)
        last_token = self._task["ids"][-1]
        logits = self._logits([[last_token] for _ in states], rounds=False)
        return logits[:, -1].float().log_softmax(-1)


def _report_progress(done: int, total: int) -> None:
    """Print a count in the form that `steps.run` reads."""
    print(f"[{done}/{total}]", flush=True)


def _save_pass(model: HookedModel, exchange: Path, name: str, *, rounds: bool) -> Any:
    """Run a pass and save its results. Returns each unfed layer's output at the last position, for the lens."""
    states, logprobs = model.run_pass(rounds=rounds)
    np.save(exchange / f"{name}-states.npy", states[_FED].numpy())
    np.save(exchange / f"{name}-logprobs.npy", logprobs.numpy())
    return states[_UNFED, 1:, -1].clone()


def _run_passes(task: dict[str, Any], exchange: Path) -> None:
    """Save the exact pass, the rounded one and, if the task asks for it, the lens."""
    outputs_file = exchange / "layer-outputs.npy"
    layer_outputs = np.load(outputs_file, mmap_mode="r") if outputs_file.exists() else None
    model = HookedModel(_load_model(task), task, layer_outputs)
    with torch.no_grad():
        _report_progress(0, 2)
        last_states = _save_pass(model, exchange, "exact", rounds=False)
        _report_progress(1, 2)
        _save_pass(model, exchange, "rounded", rounds=True)
        if task["lens"]:
            np.save(exchange / "lens.npy", model.lens(last_states).numpy())


def _score_windows(task: dict[str, Any]) -> None:
    """Compute in float32 the log-probabilities of the second half of each window, and store them in float16."""
    model = _load_model(task).float()
    windows = task["windows"]
    with torch.no_grad(), open(task["store"], "wb") as store:
        for done, ids in enumerate(windows):
            _report_progress(done, len(windows))
            logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
            logprobs = logits[len(ids) // 2 : -1].log_softmax(-1).clamp_min(_LOWEST_LOGPROB)
            store.write(logprobs.half().numpy().tobytes())


def main(exchange: Path) -> None:
    task = json.loads((exchange / "task.json").read_text())
    torch.set_num_threads(task["threads"])
    if task["kind"] == "windows":
        _score_windows(task)
    else:
        _run_passes(task, exchange)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
