"""A loaded model: its weights, where they went and what kind of model it is."""

import ctypes
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import Settings
from tokenglass.engine.errors import InputError, OutOfMemory
from tokenglass.engine.events import Log
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.native import overrides, pages
from tokenglass.engine.native.devices import Device
from tokenglass.engine.native.lib import POINTER, captured, llama, reason
from tokenglass.engine.native.vocab import Vocab

Going = Callable[[float], bool]  # hears the share that is loaded, and says whether to go on
_PLACED = re.compile(r"layer +(\d+) assigned to device ([^,]+),")
_BUFFER = re.compile(r": +(\S+) +(model|LoRA|KV|RS|compute|output) buffer size = +([\d.]+) MiB")
_ALLOCATION = re.compile(r"alloc|out of memory", re.IGNORECASE)


def failure(doing: str, log: list[Log]) -> Exception:
    full = any(line.level == "error" and _ALLOCATION.search(line.text) for line in log)
    return (OutOfMemory if full else InputError)(f"llama.cpp cannot {doing}: {reason(log)}")


def buffers(log: list[Log], devices: list[Device]) -> list[tuple[str, str, int]]:
    """Device, kind and bytes of each buffer that the log reports. Pinned and mapped host memory count as CPU."""
    found = filter(None, (_BUFFER.search(line.text) for line in log))
    return [(owner(match[1], devices), match[2], round(float(match[3]) * 2**20)) for match in found]


def owner(buffer: str, devices: list[Device]) -> str:
    """The device behind a buffer type such as CUDA0, MTL0_Mapped, CUDA_Host or RPC0[host:port]."""
    if remote := re.fullmatch(r"RPC(\d+)\[(.*)\]", buffer):  # the number counts devices within that server
        return [device.name for device in devices if device.description == remote[2]][int(remote[1])]
    return next((device.name for device in devices if device.name == buffer.split("_")[0]), "CPU")


def _shares(text: str, devices: list[Device]) -> ctypes.Array[ctypes.c_float]:
    try:
        shares = [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        shares = []
    if not shares or not 0 < sum(shares) < math.inf or min(shares) < 0:
        raise InputError(f"--tensor-split takes shares such as 3,1, not {text!r}")
    if len(shares) > len(devices):
        raise InputError(f"--tensor-split has {len(shares)} shares, but {len(devices)} devices are in use")
    return (ctypes.c_float * hardware.most_devices())(*shares)


class Weights:
    """Without `progress`, llama.cpp plans every buffer and allocates none."""

    def __init__(
        self,
        path: Path,
        devices: list[Device],
        layers: int,
        split: str | None,
        progress: Going | None,
        settings: Settings,
    ) -> None:
        simulate = progress is None
        params = llama.llama_model_default_params()
        self._arrays = hardware.pointers(devices), _shares(split, devices) if split else None  # llama.cpp keeps both
        params.devices, params.tensor_split = ctypes.cast(self._arrays[0], POINTER), self._arrays[1]
        self._overrides = overrides.metadata(settings), overrides.placements(settings, devices)
        params.kv_overrides, params.tensor_buft_overrides = self._overrides[0], ctypes.cast(self._overrides[1], POINTER)
        params.load_mode = overrides.load_mode(settings)
        params.n_gpu_layers = layers if devices else 0
        params.progress_callback = llama.llama_progress_callback(lambda done, _: not progress or progress(done))
        if simulate:
            params.no_alloc, params.load_mode = True, llama.LLAMA_LOAD_MODE_NONE
        with captured(quiet=simulate) as log:
            self.pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not self.pointer:
            raise failure(f"load {path}", log)
        try:
            self.unused_overrides = overrides.unused_metadata(settings, log)
        except InputError:
            llama.llama_model_free(self.pointer)
            raise

        self.devices, self.simulated = devices, simulate
        self.unlocked = any("failed to mlock" in line.text for line in log)
        self._adapters: list[tuple[Any, float]] = []
        self.vocab = Vocab(self.pointer)
        self.layers: int = llama.llama_model_n_layer(self.pointer)
        self.width: int = llama.llama_model_n_embd(self.pointer)
        self.trained_context: int = llama.llama_model_n_ctx_train(self.pointer)
        self.window: int = llama.llama_model_n_swa(self.pointer)  # 0 without sliding-window attention
        self.attends: bool = not llama.llama_model_is_recurrent(self.pointer)  # a hybrid attends, and is recurrent too
        self.recurrent: bool = not self.attends or llama.llama_model_is_hybrid(self.pointer)
        self.roped: bool = llama.llama_model_rope_type(self.pointer) != llama.LLAMA_ROPE_TYPE_NONE
        self.decodes = not (llama.llama_model_has_encoder(self.pointer) or llama.llama_model_is_diffusion(self.pointer))
        placed = {int(match[1]): match[2] for line in log if (match := _PLACED.search(line.text))}
        self.placement = [placed[layer] for layer in sorted(placed)]
        self.buffers = buffers(log, devices)
        if not (simulate or settings.mlock) and any("REPACK model buffer" in line.text for line in log):
            pages.release(path)

    def adapt(self, path: Path, scale: float) -> None:
        """Load a LoRA for every later context. It is freed with the model."""
        with captured() as log:
            adapter = llama.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            raise failure(f"apply the adapter {path} to this model", log)
        self._adapters.append((adapter, scale))
        self.buffers += buffers(log, self.devices)

    def create(self, params: Any) -> Any:
        """A llama_context with the adapters applied, or None."""
        context = llama.llama_init_from_model(self.pointer, params)
        if context and (count := len(self._adapters)):
            adapters, scales = zip(*self._adapters, strict=True)
            pointers = (llama.llama_adapter_lora_p_ctypes * count)(*adapters)
            llama.llama_set_adapters_lora(context, pointers, count, (ctypes.c_float * count)(*scales))
        return context

    def close(self) -> None:
        llama.llama_model_free(self.pointer)
        del self.pointer, self.vocab.pointer  # a later use raises, where llama.cpp would crash
