"""What the settings change in how llama.cpp loads a model: metadata, and the place of single tensors."""

import ctypes
import re
from typing import Any

from tokenglass.configs import InputError, Settings, forms
from tokenglass.engine.events import Log
from tokenglass.engine.native.devices import Device
from tokenglass.engine.native.lib import POINTER, TEXT, ggml, llama

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_FIELDS = {int: ("INT", "val_i64"), float: ("FLOAT", "val_f64"), bool: ("BOOL", "val_bool"), str: ("STR", "val_str")}


class _Placement(ctypes.Structure):
    """llama_model_tensor_buft_override"""

    _fields_ = [("pattern", TEXT), ("buffer_type", POINTER)]


def metadata(settings: Settings) -> Any:
    """An array of llama_model_kv_override that ends with an empty key, or None."""
    values = forms.overrides(*settings.override_kv)
    array = (llama.llama_model_kv_override * (len(values) + 1))()
    for entry, (key, value) in zip(array, values.items(), strict=False):
        kind, field = _FIELDS[type(value)]
        entry.key, entry.tag = key.encode(), getattr(llama, f"LLAMA_KV_OVERRIDE_TYPE_{kind}")
        setattr(entry.value, field, value.encode() if isinstance(value, str) else value)
    return array if values else None


def unused_metadata(settings: Settings, log: list[Log]) -> list[str]:
    """The keys that llama.cpp did not read. It would carry on after one of the wrong type too; that is refused."""
    text = "\n".join(line.text for line in log)
    if wrong := re.search(r"Bad metadata override type for key '(.*)', expected (\w+) but got (\w+)", text):
        raise InputError("--override-kv: {} takes {}, not {}".format(*wrong.groups()))
    used = re.findall(r"Using metadata override \(.*?\) '(.*?)' = ", text)
    return [key for key in forms.overrides(*settings.override_kv) if key not in used]


def rules(settings: Settings, devices: list[Device]) -> list[tuple[str, str]]:
    """Patterns with their device's name. The first that finds a tensor places it."""
    known, found = {name.lower(): name for name in ("CPU", *(device.name for device in devices))}, []
    for pattern, name in forms.placements(*settings.override_tensor):
        if name.lower() not in known:
            raise InputError(f"--override-tensor names {name!r}; the devices in use are {', '.join(known.values())}")
        found.append((pattern, known[name.lower()]))
    if settings.cpu_moe or settings.n_cpu_moe:
        layers = "" if settings.cpu_moe else rf"blk\.({'|'.join(map(str, range(settings.n_cpu_moe)))})"
        found.append((layers + EXPERTS, "CPU"))
    return found


def placements(settings: Settings, devices: list[Device]) -> Any:
    """`rules` as the array that llama.cpp takes, or None."""
    if not (found := rules(settings, devices)):
        return None
    types = {each.name: ggml("ggml_backend_dev_buffer_type", POINTER, POINTER)(each.pointer) for each in devices}
    types["CPU"] = ggml("ggml_backend_cpu_buffer_type", POINTER)()
    return (_Placement * (len(found) + 1))(*(_Placement(pattern.encode(), types[name]) for pattern, name in found))


def load_mode(settings: Settings) -> int:
    name = {(True, False): "AUTO", (True, True): "MMAP_MLOCK", (False, False): "NONE", (False, True): "MLOCK"}
    return int(getattr(llama, f"LLAMA_LOAD_MODE_{name[settings.mmap, settings.mlock]}"))
