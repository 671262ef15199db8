"""What the settings change in how llama.cpp loads a model: metadata, and the place of single tensors."""

import ctypes
import re
from typing import Any

from tokenglass.configs import InputError, Settings, forms
from tokenglass.engine.events import Log
from tokenglass.engine.native import ggml
from tokenglass.engine.native.ggml import POINTER, TEXT
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.native.lib import llama

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"

# What the log says about an override of metadata
_WRONG_TYPE = re.compile(r"Bad metadata override type for key '(.*)', expected (\w+) but got (\w+)")
_USED_KEY = re.compile(r"Using metadata override \(.*?\) '(.*?)' = ")


class _TensorOverride(ctypes.Structure):
    """llama_model_tensor_buft_override"""

    _fields_ = [("pattern", TEXT), ("buft", POINTER)]


def metadata_array(settings: Settings) -> Any:
    """--override-kv as an array of llama_model_kv_override that ends with an empty key, or None."""
    values = forms.overrides(*settings.override_kv)
    if not values:
        return None
    array = (llama.llama_model_kv_override * (len(values) + 1))()
    for entry, (key, value) in zip(array, values.items(), strict=False):
        entry.key = key.encode()
        _set_value(entry, value)
    return array


def _set_value(entry: Any, value: object) -> None:
    """Fill the tagged union of a llama_model_kv_override."""
    match value:
        case bool():  # before int, of which it is a subclass
            entry.tag = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL
            entry.value.val_bool = value
        case int():
            entry.tag = llama.LLAMA_KV_OVERRIDE_TYPE_INT
            entry.value.val_i64 = value
        case float():
            entry.tag = llama.LLAMA_KV_OVERRIDE_TYPE_FLOAT
            entry.value.val_f64 = value
        case str():
            entry.tag = llama.LLAMA_KV_OVERRIDE_TYPE_STR
            entry.value.val_str = value.encode()


def unused_metadata(settings: Settings, log: list[Log]) -> list[str]:
    """The keys of --override-kv that llama.cpp did not read during a load.

    A value of the wrong type is refused here, though llama.cpp would carry on without it.
    """
    text = "\n".join(line.text for line in log)
    wrong_type = _WRONG_TYPE.search(text)
    if wrong_type:
        key, expected, given = wrong_type.groups()
        raise InputError(f"--override-kv: {key} takes {expected}, not {given}")
    used_keys = _USED_KEY.findall(text)
    return [key for key in forms.overrides(*settings.override_kv) if key not in used_keys]


def placement_rules(settings: Settings, devices: list[Device]) -> list[tuple[str, str]]:
    """Patterns of tensor names, each with the name of a device. The first pattern that finds a tensor places it."""
    device_names = ["CPU", *(device.name for device in devices)]
    by_lower_case = {name.lower(): name for name in device_names}
    rules = []
    for pattern, name in forms.placements(*settings.override_tensor):
        if name.lower() not in by_lower_case:
            in_use = ", ".join(by_lower_case.values())
            raise InputError(f"--override-tensor names {name!r}; the devices in use are {in_use}")
        rules.append((pattern, by_lower_case[name.lower()]))
    if settings.cpu_moe:
        rules.append((EXPERT_TENSORS, "CPU"))
    elif settings.n_cpu_moe:
        first_layers = "|".join(str(layer) for layer in range(settings.n_cpu_moe))
        rules.append((rf"blk\.({first_layers}){EXPERT_TENSORS}", "CPU"))
    return rules


def placement_array(settings: Settings, devices: list[Device]) -> Any:
    """The placement rules as the null-terminated array that llama.cpp takes, or None."""
    rules = placement_rules(settings, devices)
    if not rules:
        return None
    buffer_types = {device.name: ggml.backend_dev_buffer_type(device.pointer) for device in devices}
    buffer_types["CPU"] = ggml.backend_cpu_buffer_type()
    entries = [_TensorOverride(pattern.encode(), buffer_types[name]) for pattern, name in rules]
    return (_TensorOverride * (len(entries) + 1))(*entries)


def load_mode(settings: Settings) -> int:
    """The llama_load_mode for --mmap and --mlock."""
    if settings.mmap:
        mode = llama.LLAMA_LOAD_MODE_MMAP_MLOCK if settings.mlock else llama.LLAMA_LOAD_MODE_AUTO
    else:
        mode = llama.LLAMA_LOAD_MODE_MLOCK if settings.mlock else llama.LLAMA_LOAD_MODE_NONE
    return int(mode)
