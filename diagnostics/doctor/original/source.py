"""The original's files, and which of its tensors each of the GGUF's was made from."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import InputError, read_text
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.convert.shards import DTYPES, Stored, stored_tensors
from tokenglass.engine.models.gguf.header import Header, Tensor
from tokenglass.engine.worker.sequence import Floats

# The families whose conversion is known here, each with the tensors that it changes. For any other, what a
# conversion does is learnt from the layers themselves, and a difference that all of them share proves nothing.
_PAIRED = {r"attn_[qk]\.(weight|bias)": "paired"}
KNOWN: dict[str, dict[str, str]] = {
    **dict.fromkeys(("llama", "smollm3", "granite"), _PAIRED),
    **{name: {} for name in ("qwen2", "qwen3", "qwen3moe", "phi3", "bert")},
    **{name: {r"norm\.weight": "plus one"} for name in ("gemma", "gemma2", "gemma3")},
    "gpt2": {r"(attn_qkv|attn_output|ffn_up|ffn_down)\.weight": "transposed"},
}
FORMS = ("as it is", "paired", "transposed", "plus one", "negative exponential")
_WRAPPERS = re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?")
_MIXTRAL = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


@dataclass
class Pair:
    """A tensor of the GGUF and its source, which for a stack of experts is several."""

    tensor: Tensor
    name: str  # in the checkpoint
    parts: list[Stored]
    head: int  # the size of an attention head
    skipped: int = 0  # rows at the start of the source that the GGUF leaves out

    @property
    def kind(self) -> str:
        return re.sub(r"^blk\.\d+\.", "", self.tensor.name)

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and their length."""
        return math.prod(self.tensor.shape[1:]), self.tensor.shape[0]

    def fits(self, form: str) -> bool:
        dimensions = [size for size in self.parts[0].shape if size > 1]
        rows, width = self.shape
        if form == "transposed":
            return len(self.parts) == 1 and dimensions == [width, rows]
        if form == "paired" and (rows if rows > 1 else width) % self.head:
            return False
        count, padded = len(self.parts) * math.prod(dimensions), self.kind in ("token_embd.weight", "output.weight")
        return dimensions[-1:] in ([width], []) and (count == (rows + self.skipped) * width or padded)

    @property
    def count(self) -> int:
        """The rows that both sides have: either may pad its vocabulary."""
        return min(self.shape[0], len(self.parts) * math.prod(self.parts[0].shape) // self.shape[1])

    def rows(self, form: str, indices: NDArray[np.intp]) -> Floats:
        """These rows of the GGUF's tensor, as the checkpoint has them."""
        rows, width = self.shape
        within = np.arange(self.head).reshape(2, -1).T.ravel() if form == "paired" else np.arange(0)
        if form == "paired" and rows > 1:  # transformers rotates row i with row i + half; llama.cpp, neighbours
            indices = indices - indices % self.head + within[indices % self.head]
        views = [part.view() for part in self.parts]
        views = [view.reshape(width, -1).T if form == "transposed" else view.reshape(-1, width) for view in views]
        owners, places = np.divmod(indices + self.skipped, len(views[0]))
        raw = np.concatenate([views[owner][places[owners == owner]] for owner in np.unique(owners)])
        values = self.parts[0].floats(raw)
        if form == "paired" and rows == 1:
            values = values.reshape(-1, self.head)[:, within].reshape(1, -1)
        changed: Floats = values + 1 if form == "plus one" else -np.exp(values) if form == FORMS[-1] else values
        return changed


class Original:
    def __init__(self, name: str, folder: Path, header: Header) -> None:
        self.name, self.folder, self.header = name, folder, header
        self.known = header.architecture in KNOWN
        whole = self.json("config.json")
        inner = whole.get("text_config") or whole.get("llm_config")
        self.config: dict[str, Any] = whole | inner if isinstance(inner, dict) else whole
        if self.known and not self.number("hidden_size", "n_embd"):
            raise InputError(f"the config.json of {name} gives no hidden_size, so it is not this model's")
        self.unmatched: list[str] = []  # tensors of the checkpoint's layers that no GGUF name was found for
        # RoBERTa's positions start after its padding token.
        roberta = re.search("roberta|camembert", str(self.config.get("model_type")))
        self.offset = int(self.number("pad_token_id") or 0) + 1 if roberta else 0

    def json(self, name: str) -> dict[str, Any]:
        table: dict[str, Any] = checkpoint.read_json(self.folder / name)
        return table

    def number(self, *keys: str) -> Any:
        """The first of these keys of config.json that holds a number."""
        return next((value for key in keys if type(value := self.config.get(key)) in (int, float)), None)

    @cached_property
    def template(self) -> str | None:
        if (file := self.folder / "chat_template.jinja").is_file():
            return read_text(file)
        files = (self.json(name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
        if isinstance(found := next(filter(None, files), None), list):
            found = next((each.get("template") for each in found if each.get("name") == "default"), None)
        return found if isinstance(found, str) else None

    def token(self, role: str) -> str | None:
        """The text of the "bos" or "eos" token."""
        files = (self.json(name).get(f"{role}_token") for name in ("tokenizer_config.json", "special_tokens_map.json"))
        found = next(filter(None, files), None)
        return found.get("content") if isinstance(found, dict) else found

    def form(self, pair: Pair) -> str:
        """What this family's conversion does to the tensor."""
        changes = KNOWN.get(self.header.architecture, {}).items()
        return next((form for pattern, form in changes if re.search(pattern, pair.tensor.name)), FORMS[0])

    @cached_property
    def sources(self) -> dict[str, dict[str, Stored]]:
        """The checkpoint's tensors under the names that a GGUF gives them."""
        architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        layers = self.number("num_hidden_layers", "n_layer", "num_layers") or self.header.get("block_count", 0)
        names = gguf.get_tensor_name_map(
            architectures.get(self.header.architecture, gguf.MODEL_ARCH.LLAMA), min(int(layers), 512)
        )
        found: dict[str, dict[str, Stored]] = {}
        for name, stored in ({} if checkpoint.is_pickled(self.folder) else stored_tensors(self.folder)).items():
            plain = (
                _WRAPPERS.sub("model.", name)
                .removeprefix("bert.")
                .removeprefix("roberta.")
                .replace("model.lm_head", "lm_head")
            )
            plain = re.sub(r"\.experts\.\d+\.(\w+)", lambda m: f".experts.{_MIXTRAL.get(m[1], m[1])}", plain)
            plain = plain.replace("block_sparse_moe.experts", "mlp.experts")
            tried = (names.get_name(prefix + plain, (".weight", ".bias")) for prefix in ("", "transformer.", "model."))
            if (ours := next(filter(None, tried), None)) and not name.endswith((".attn.bias", ".masked_bias")):
                found.setdefault(ours, {})[name] = stored
            elif re.search(r"\.\d+\.", name):
                self.unmatched.append(name)
        if "token_embd.weight" in found:
            found.setdefault("output.weight", found["token_embd.weight"])
        return found

    @cached_property
    def pairs(self) -> list[Pair]:
        width, heads = self.number("hidden_size", "n_embd") or 2, self.number("num_attention_heads", "n_head") or 1
        head, found = max(2, int(self.number("head_dim") or width // heads) // 2 * 2), []
        for tensor in self.header.tensors:
            source = self.sources.get(tensor.name, {})
            names = sorted(source, key=lambda name: (len(name), name))
            if names and all(stored.dtype in DTYPES for stored in source.values()):  # not FP8 or packed integers
                skipped = self.offset * (tensor.name == "position_embd.weight")
                found.append(Pair(tensor, names[0], [source[name] for name in names], head, skipped))
        return found
