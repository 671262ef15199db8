"""A model: llama.cpp's weights, with what the file says about them."""

from tokenglass.configs import InputError
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native.devices import Device
from tokenglass.engine.native.model import Going, Weights


class Model(Weights):
    def __init__(
        self, header: Header, devices: list[Device], layers: int, split: str | None, progress: Going | None
    ) -> None:
        if not header.tensors:
            raise InputError(f"{header.path} holds only a vocabulary, with no weights")
        super().__init__(header.path, devices, layers, split, progress)
        self.header = header
        self.generates = bool(self.decodes and header.get("attention.causal", "bert" not in header.architecture))
