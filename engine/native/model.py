"""A loaded model: its weights, where they went and what kind of model it is."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import Settings
from tokenglass.configs.errors import InputError
from tokenglass.engine.events import Log
from tokenglass.engine.native import hardware, overrides, pages
from tokenglass.engine.native.buffers import logged_buffers
from tokenglass.engine.native.ggml import POINTER
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.native.lib import llama
from tokenglass.engine.native.log import capture_log, failure, log_matches
from tokenglass.engine.native.vocab import Vocab

LoadProgress = Callable[[float], bool]  # takes the share that is loaded, and says whether to go on

# What the log says during a load
_LAYER_PLACED = re.compile(r"layer +(?P<layer>\d+) assigned to device (?P<device>[^,]+),")
_MLOCK_FAILED = "failed to VirtualLock" if sys.platform == "win32" else "failed to mlock"
_REPACKED = "REPACK model buffer"


class Weights:
    """A llama_model with `layers` offloaded to `devices`.

    Without `progress` the load is only simulated: llama.cpp plans every buffer and allocates none.
    """

    def __init__(
        self,
        path: Path,
        devices: list[Device],
        layers: int,
        tensor_split: str | None,
        progress: LoadProgress | None,
        settings: Settings,
    ) -> None:
        self.devices = devices
        self.simulated = progress is None
        params = self._load_parameters(layers, tensor_split, progress, settings)
        with capture_log(quiet=self.simulated) as log:
            self.pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not self.pointer:
            raise failure(f"load {path}", log)
        try:
            self.unused_overrides = overrides.unused_metadata(settings, log)
        except InputError:
            llama.llama_model_free(self.pointer)
            raise

        self.vocab = Vocab(self.pointer)
        self.layers: int = llama.llama_model_n_layer(self.pointer)
        self.width: int = llama.llama_model_n_embd(self.pointer)
        self.trained_context: int = llama.llama_model_n_ctx_train(self.pointer)
        self.window: int = llama.llama_model_n_swa(self.pointer)  # 0 without sliding-window attention
        self.attends: bool = not llama.llama_model_is_recurrent(self.pointer)  # a hybrid attends, and is recurrent too
        self.recurrent: bool = not self.attends or llama.llama_model_is_hybrid(self.pointer)
        self.has_rope: bool = llama.llama_model_rope_type(self.pointer) != llama.LLAMA_ROPE_TYPE_NONE
        self.decodes = not (llama.llama_model_has_encoder(self.pointer) or llama.llama_model_is_diffusion(self.pointer))

        self.placement = _placement(log)
        self.buffers = logged_buffers(log, devices)
        self.mlock_failed = any(_MLOCK_FAILED in line.text for line in log)
        self._lora_pointers: list[Any] = []
        self._lora_scales: list[float] = []

        repacked = any(_REPACKED in line.text for line in log)
        if repacked and not self.simulated and not settings.mlock:
            pages.release(path)

    def _load_parameters(
        self, layers: int, tensor_split: str | None, progress: LoadProgress | None, settings: Settings
    ) -> Any:
        """llama_model_params. The arrays become attributes because llama.cpp keeps pointers to them."""
        self._device_array = hardware.device_array(self.devices)
        self._split_array = _split_array(tensor_split, self.devices)
        self._metadata_array = overrides.metadata_array(settings)
        self._placement_array = overrides.placement_array(settings, self.devices)

        def on_progress(share: float, _user_data: Any) -> bool:
            return progress is None or progress(share)

        params = llama.llama_model_default_params()
        params.devices = ctypes.cast(self._device_array, POINTER)
        params.tensor_split = self._split_array
        params.kv_overrides = self._metadata_array
        params.tensor_buft_overrides = ctypes.cast(self._placement_array, POINTER)
        params.load_mode = overrides.load_mode(settings)
        params.n_gpu_layers = layers if self.devices else 0
        params.progress_callback = llama.llama_progress_callback(on_progress)  # `params` keeps it alive
        if self.simulated:
            params.no_alloc = True
            params.load_mode = llama.LLAMA_LOAD_MODE_NONE
        return params

    def add_lora(self, path: Path, scale: float) -> None:
        """Load a LoRA for every later context. It is freed with the model."""
        with capture_log() as log:
            lora = llama.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not lora:
            raise failure(f"apply the adapter {path} to this model", log)
        self._lora_pointers.append(lora)
        self._lora_scales.append(scale)
        self.buffers += logged_buffers(log, self.devices)

    def new_context(self, params: Any) -> Any:
        """A llama_context with the LoRAs applied, or None if llama.cpp cannot make one."""
        context = llama.llama_init_from_model(self.pointer, params)
        count = len(self._lora_pointers)
        if context and count:
            pointers = (llama.llama_adapter_lora_p_ctypes * count)(*self._lora_pointers)
            scales = (ctypes.c_float * count)(*self._lora_scales)
            llama.llama_set_adapters_lora(context, pointers, count, scales)
        return context

    def close(self) -> None:
        llama.llama_model_free(self.pointer)
        del self.pointer, self.vocab.pointer  # a later use raises, where llama.cpp would crash


def _split_array(tensor_split: str | None, devices: list[Device]) -> ctypes.Array[ctypes.c_float]:
    """Each device's share of the layers, as llama.cpp takes them, from a text such as "3,1" or "3/1".

    Without one they follow the free memory that was planned with. llama.cpp would not know what is set aside.
    """
    array_type = ctypes.c_float * hardware.max_devices()
    if not tensor_split:
        return array_type(*(device.free for device in devices))
    try:
        shares = [float(part) for part in re.split("[,/]", tensor_split)]
    except ValueError:
        shares = []
    if not shares or not 0 < sum(shares) < math.inf or min(shares) < 0:
        raise InputError(f"--tensor-split takes shares such as 3,1, not {tensor_split!r}")
    if len(shares) > len(devices):
        raise InputError(f"--tensor-split has {len(shares)} shares, but {len(devices)} devices are in use")
    return array_type(*shares)


def _placement(log: list[Log]) -> list[str]:
    """The device of each layer, in order."""
    device_by_layer = {int(match["layer"]): match["device"] for match in log_matches(_LAYER_PLACED, log)}
    return [device_by_layer[layer] for layer in sorted(device_by_layer)]
