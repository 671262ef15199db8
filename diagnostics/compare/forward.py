"""The original checkpoint under transformers. A script, for a process of its own; see doctor/original/running.py.

Each pass has two rows. The first is the model's own computation. In the second, every layer is fed what llama.cpp fed
it, so that a layer's error does not include those of the layers before. The first pass is exact, and the second rounds
weights and activations as the GGUF's types do, which shows what quantisation explains.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers


def _load(folder: str, trusted: bool) -> Any:
    options: dict[str, Any] = {"dtype": "auto", "trust_remote_code": trusted, "attn_implementation": "eager"}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    sees = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, **options).eval()


def _rounded(values: Any, levels: float, block: int = 32) -> Any:
    """To the nearest of so many levels each side of zero, with a scale for each block. In place."""
    if levels and values.shape[-1] % block == 0:
        for part in values.view(-1, block).split(1 << 15):
            step = part.abs().amax(-1, keepdim=True).clamp_min(1e-30) / levels
            part.div_(step).round_().mul_(step)
    return values


class Run:
    def __init__(self, model: Any, task: dict[str, Any], fed: Any) -> None:
        self.model, self.task, self.fed, self.rough = model, task, fed, False
        lists = (m for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList) and "vis" not in name)
        self.layers: Any = next((each for each in lists if len(each) == task["layers"]), None)
        if self.layers is None:
            raise ValueError(f"the original has no stack of {task['layers']} layers")
        self.names = {id(each): name for name, each in model.named_parameters()}
        self.states: list[Any] = []
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        inside = {id(module) for layer in self.layers for module in layer.modules()}
        others = [m for m in model.modules() if id(m) not in inside and m is not table and list(m.parameters(False))]
        for module in (*self.layers, *others):
            self._widen(module, whole=id(module) in inside)
        table.register_forward_hook(self._embedded)
        head.register_forward_pre_hook(lambda _, given: (given[0][:, -task["kept"] :],), prepend=True)
        for module in model.modules():
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2 and not isinstance(module, torch.nn.Embedding):
                module.register_forward_pre_hook(self._activations)
        for layer in self.layers:
            layer.register_forward_hook(self._layer_done)
        self.layers[0].register_forward_pre_hook(self._first_input, with_kwargs=True)

    def _format(self, weight: Any) -> tuple[float, int]:
        """Its levels, and the block in which llama.cpp rounds what it multiplies."""
        levels, block = self.task["formats"].get(self.names.get(id(weight)), self.task["usual"])
        return (levels, block) if self.rough and weight.ndim > 1 else (0, 0)

    def _widen(self, module: Any, whole: bool) -> None:
        """Only the layer at work is in float32, so memory stays near the size of the checkpoint."""
        weights, kept = list(module.parameters(whole)), list[Any]()

        def before(*_: object) -> None:
            kept[:] = [weight.data for weight in weights]
            for weight in weights:
                levels = self._format(weight)[0]
                weight.data = _rounded(weight.data.to(torch.float32, copy=bool(levels)), levels)

        def after(*_: object) -> None:
            for weight, data in zip(weights, kept, strict=True):
                weight.data = data

        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)

    def _embedded(self, table: Any, _: object, rows: Any) -> Any:
        return _rounded(rows.to(torch.float32, copy=True), self._format(table.weight)[0])

    def _activations(self, module: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
        block = self._format(module.weight)[1]
        if not block:
            return given
        return _rounded(given[0].clone(memory_format=torch.contiguous_format), 127, block), *given[1:]

    def _first_input(self, _: object, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.states.append((given[0] if given else named["hidden_states"]).clone())

    def _layer_done(self, _: object, __: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        self.states.append(hidden.clone())
        if self.fed is not None and hidden.shape[1:] == self.fed.shape[1:]:
            hidden[1] = torch.from_numpy(np.array(self.fed[len(self.states) - 2]))

    def __call__(self, rough: bool) -> tuple[Any, Any]:
        """The input and each layer's output, by row; and the log-probabilities."""
        self.rough, self.states = rough, []
        logits = self.model(input_ids=torch.tensor([self.task["ids"]] * 2), use_cache=False).logits
        return torch.stack(self.states, 1), logits.float().log_softmax(-1)

    def lens(self, states: Any) -> Any:
        """What the model's own head makes of each layer's last position: one more pass, ending in those states."""
        self.rough, self.states, self.fed = False, [], None

        def replace(_: object, __: object, output: Any) -> None:
            (output[0] if isinstance(output, tuple) else output).copy_(states[:, None])

        self.layers[-1].register_forward_hook(replace)
        logits = self.model(input_ids=torch.tensor([self.task["ids"][-1:]] * len(states)), use_cache=False).logits
        return logits[:, -1].float().log_softmax(-1)


def _score(task: dict[str, Any]) -> None:
    """For bench/fidelity.py: the log-probabilities in the second half of each window, in float32."""
    model = _load(task["original"], task["trusted"]).float()
    with torch.no_grad(), open(task["store"], "wb") as file:
        for done, ids in enumerate(task["windows"]):
            print(f"[{done}/{len(task['windows'])}]", flush=True)
            logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, len(ids) // 2 : -1]
            file.write(logits.log_softmax(-1).clamp_min(-80).half().numpy().tobytes())


def main(folder: Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    torch.set_num_threads(task["threads"])
    if "windows" in task:
        return _score(task)
    fed = np.load(folder / "fed.npy", mmap_mode="r") if (folder / "fed.npy").exists() else None
    run = Run(_load(task["original"], task["trusted"]), task, fed)
    with torch.no_grad():
        for number, name in enumerate(("exact", "rough")):
            print(f"[{number}/2]", flush=True)
            states, logprobs = run(rough=bool(number))
            np.save(folder / f"{name}-states.npy", states[1].numpy())
            np.save(folder / f"{name}-logprobs.npy", logprobs.numpy())
            if not number:
                own = states[0, 1:, -1].clone()
        if task["lens"]:
            np.save(folder / "lens.npy", run.lens(own).numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
