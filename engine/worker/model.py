"""A model: llama.cpp's weights, with what the file says about them."""

from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native.model import Weights


class Model(Weights):
    def __init__(self, header: Header, *placement: Any) -> None:
        if not header.tensors:
            raise InputError(f"{header.path} holds only a vocabulary, with no weights")
        super().__init__(header.path, *placement)
        self.header = header
        self.generates = bool(self.decodes and header.get("attention.causal", "bert" not in header.architecture))
