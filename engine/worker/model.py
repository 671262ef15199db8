"""A model: llama.cpp's weights, with what the file says about them."""

from pathlib import Path

from tokenglass.configs import InputError, Settings, forms
from tokenglass.engine.models.gguf.header import Header, read_header
from tokenglass.engine.models.sources import ollama
from tokenglass.engine.native.devices import Device
from tokenglass.engine.native.model import Going, Weights


class Model(Weights):
    def __init__(
        self,
        header: Header,
        devices: list[Device],
        layers: int,
        split: str | None,
        progress: Going | None,
        settings: Settings | None = None,
    ) -> None:
        if not header.tensors:
            raise InputError(f"{header.path} holds only a vocabulary, with no weights")
        settings = settings or Settings()
        self.adapters = [(_adapter(file), scale) for file, scale in map(forms.adapter, settings.lora) if progress]
        with ollama.explaining(header, bool(settings.override_kv or settings.override_tensor)):
            super().__init__(header.path, devices, layers, split, progress, settings)
        self.header = header
        self.generates = bool(self.decodes and header.get("attention.causal", "bert" not in header.architecture))
        try:
            for adapter, scale in self.adapters:
                self.adapt(adapter.path, scale)
        except Exception:
            self.close()
            raise


def _adapter(file: str) -> Header:
    if (Path(file) / "adapter_config.json").is_file() or file.endswith(".safetensors"):
        raise InputError(f"{file} is a PEFT adapter: make a GGUF of it with llama.cpp's convert_lora_to_gguf.py")
    header = read_header(Path(file))
    if header.metadata.get("general.type") != "adapter":
        raise InputError(f"{file} is not a LoRA adapter; a whole model goes to -m")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise InputError(f"{file} is an activated LoRA, which applies only after certain tokens; that is not supported")
    return header
