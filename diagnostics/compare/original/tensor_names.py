"""The names that a GGUF gives to a checkpoint's tensors, as they are stored or as transformers has loaded them."""

import re

import gguf

_MOST_LAYERS = 512  # that names are made for, whatever config.json says
# How a multimodal checkpoint prefixes the tensors of its text model.
_TEXT_MODEL_PREFIX = re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?")
_EXPERT = re.compile(r"\.experts\.\d+\.(?P<matrix>\w+)")
_MIXTRAL_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_ATTENTION_MASKS = (".attn.bias", ".masked_bias")  # buffers that are named like biases
_FUSED_EXPERTS = "experts.gate_up_proj"
_UNFUSED_EXPERTS = ("experts.gate_proj", "experts.up_proj")


class TensorNames:
    """The names in a GGUF of this architecture, with this many layers."""

    def __init__(self, architecture: str, layers: int) -> None:
        architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
        member = architectures.get(architecture, gguf.MODEL_ARCH.LLAMA)
        self._name_map = gguf.get_tensor_name_map(member, min(layers, _MOST_LAYERS))

    def of_stored(self, name: str) -> str | None:
        """The GGUF's name for a tensor of the checkpoint. All the experts of a layer's matrix get the same one."""
        if name.endswith(_ATTENTION_MASKS):
            return None
        name = _TEXT_MODEL_PREFIX.sub("model.", name)
        name = name.removeprefix("bert.").removeprefix("roberta.")
        name = name.replace("model.lm_head", "lm_head")
        name = _EXPERT.sub(_stacked_experts, name)
        name = name.replace("block_sparse_moe.experts", "mlp.experts")
        for prefix in ("", "transformer.", "model."):
            gguf_name = self._name_map.get_name(prefix + name, try_suffixes=(".weight", ".bias"))
            if gguf_name:
                return gguf_name
        return None

    def of_loaded(self, name: str) -> list[str]:
        """The names that a GGUF may have for a parameter of a loaded model, or for its parts.

        transformers stacks a mixture's experts in one parameter, whose name has no ".weight", and fuses gate with up.
        """
        spellings = [name]
        if _FUSED_EXPERTS in name:
            spellings += [name.replace(_FUSED_EXPERTS, unfused) for unfused in _UNFUSED_EXPERTS]
        gguf_names = []
        for spelling in spellings:
            gguf_name = self.of_stored(spelling)
            if gguf_name:
                gguf_names += [gguf_name, f"{gguf_name}.weight"]
        return gguf_names


def _stacked_experts(expert: re.Match[str]) -> str:
    """Drop an expert's number, and give its matrix the usual name if it has Mixtral's."""
    matrix = expert["matrix"]
    return f".experts.{_MIXTRAL_MATRICES.get(matrix, matrix)}"
