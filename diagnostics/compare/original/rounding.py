"""How to round each parameter under transformers, so as to imitate the type that the GGUF holds it in."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tokenglass.diagnostics.compare.original.tensor_names import TensorNames
from tokenglass.engine.models.gguf.header import Tensor

_SCALE_BITS = 0.2  # taken from a type's bits per weight before rounding down, so that its scales do not count
_BLOCK = 32
_SUPER_BLOCK = 256


class Rounding(NamedTuple):
    """How to imitate a GGUF type. Zero means that nothing is rounded."""

    weight_levels: float  # on each side of zero
    activation_block: int  # the number of activations that share a scale, where they are multiplied by the weight


NO_ROUNDING = Rounding(weight_levels=0, activation_block=0)
_FLOAT_ROUNDINGS = {"F32": NO_ROUNDING, "F16": NO_ROUNDING, "BF16": Rounding(weight_levels=255, activation_block=0)}


def rounding_of(tensor: Tensor) -> Rounding:
    """Imitate a tensor's type by a plain quantiser with as many bits, and by llama.cpp's block for activations."""
    if tensor.type in _FLOAT_ROUNDINGS:
        return _FLOAT_ROUNDINGS[tensor.type]
    stored_bits = 8 * tensor.nbytes / math.prod(tensor.shape)
    bits = math.floor(stored_bits - _SCALE_BITS)
    levels = max(1, 2 ** (bits - 1) - 0.5)
    return Rounding(levels, _SUPER_BLOCK if _has_super_blocks(tensor.type) else _BLOCK)


def _has_super_blocks(tensor_type: str) -> bool:
    if tensor_type == "IQ4_NL":
        return False
    return tensor_type.endswith("_K") or tensor_type.startswith(("IQ", "TQ"))


class ModelRoundings:
    """The rounding of each parameter of a loaded model, given that of each of the GGUF's tensors by its name."""

    def __init__(self, by_gguf_name: dict[str, Rounding], names: TensorNames) -> None:
        self._by_gguf_name = by_gguf_name
        self._names = names
        self.embeddings = self._coarsest_of(["token_embd.weight"])
        # A GGUF may hold an output matrix, of another type, where the checkpoint ties it to the embeddings.
        self.head = by_gguf_name.get("output.weight", self.embeddings)

    def of_parameter(self, name: str) -> Rounding:
        if name.endswith("bias"):  # a mixture's are matrices, and are not quantised
            return NO_ROUNDING
        return self._coarsest_of(self._names.of_loaded(name))

    def _coarsest_of(self, gguf_names: Iterable[str]) -> Rounding:
        """The coarsest rounding among these tensors. If the GGUF has none of them, it is the coarsest of all."""
        candidates = [self._by_gguf_name[name] for name in gguf_names if name in self._by_gguf_name]
        return min(candidates or self._by_gguf_name.values(), key=_fineness, default=NO_ROUNDING)


def _fineness(rounding: Rounding) -> float:
    return rounding.weight_levels or math.inf
