"""The devices that this build can compute on, local or lent over RPC."""

import ctypes
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.native.lib import INT, POINTER, SIZE, TEXT, captured, ggml, llama, reason
from tokenglass.engine.system.builds import reinstall_command

_KINDS = {0: "cpu", 1: "gpu", 2: "integrated gpu", 3: "accelerator"}
_CONNECT_SECONDS = 5


@dataclass
class Device:
    name: str
    description: str
    backend: str
    kind: str
    free: int
    total: int
    pointer: int = field(default=0, repr=False)


def _describe(pointer: int) -> Device:
    free, total = SIZE(), SIZE()
    ggml("ggml_backend_dev_memory", None, POINTER, POINTER, POINTER)(pointer, ctypes.byref(free), ctypes.byref(total))
    name, description = (ggml(f"ggml_backend_dev_{key}", TEXT, POINTER)(pointer) for key in ("name", "description"))
    backend = _backend_name(ggml("ggml_backend_dev_backend_reg", POINTER, POINTER)(pointer))
    kind = _KINDS.get(ggml("ggml_backend_dev_type", INT, POINTER)(pointer), "other")
    if kind == "cpu":  # ggml calls all of the machine's memory free
        free.value = psutil.virtual_memory().available
    return Device(name.decode(), description.decode(errors="replace"), backend, kind, free.value, total.value, pointer)


def _backend_name(registry: int) -> str:
    return str(ggml("ggml_backend_reg_name", TEXT, POINTER)(registry).decode())


def backends() -> list[str]:
    count = ggml("ggml_backend_reg_count", SIZE)()
    return [_backend_name(ggml("ggml_backend_reg_get", POINTER, SIZE)(index)) for index in range(count)]


def local() -> list[Device]:
    count = ggml("ggml_backend_dev_count", SIZE)()
    return [_describe(ggml("ggml_backend_dev_get", POINTER, SIZE)(index)) for index in range(count)]


def _rpc_function(name: str) -> int:
    registry = ggml("ggml_backend_reg_by_name", POINTER, TEXT)(b"RPC")
    if not registry:
        raise InputError(f"this build of llama.cpp has no RPC backend; get one with: {reinstall_command()}")
    return int(ggml("ggml_backend_reg_get_proc_address", POINTER, POINTER, TEXT)(registry, name.encode()))


def lent(endpoints: str | None, held: Sequence[Device] = ()) -> list[Device]:
    """The devices of RPC servers, given as host:port,... A server answers one client, so `held` ones are not probed."""
    devices = []
    for endpoint in filter(None, map(str.strip, (endpoints or "").split(","))):
        host, _, port = endpoint.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f"--rpc takes host:port, not {endpoint!r}")
        add_server = ctypes.CFUNCTYPE(POINTER, TEXT)(_rpc_function("ggml_backend_rpc_add_server"))
        try:
            if all(device.description != endpoint for device in held):  # llama.cpp would abort or hang on failure
                socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise EngineError(f"cannot reach the RPC server {endpoint}: {error}") from None
        with captured() as log:
            registry = add_server(endpoint.encode())
        if not registry:
            raise EngineError(f"{endpoint} is not an RPC server of this llama.cpp version: {reason(log)}")
        for index in range(ggml("ggml_backend_reg_dev_count", SIZE, POINTER)(registry)):
            devices.append(_describe(ggml("ggml_backend_reg_dev_get", POINTER, POINTER, SIZE)(registry, index)))
    return devices


def _named(names: str, offered: list[Device]) -> list[Device]:
    known = {device.name.lower(): device for device in offered}
    for name in (wanted := [name.strip().lower() for name in names.split(",")]):
        if name not in known:
            raise InputError(f"no device is named {name!r}; there are: {', '.join(d.name for d in offered) or 'none'}")
    return [known[name] for name in wanted]


def chosen(settings: Settings, held: Sequence[Device] = ()) -> list[Device]:
    """The devices to offload to, in llama.cpp's order: RPC servers, then GPUs."""
    if (settings.device or "").lower() in ("none", "cpu"):
        return []
    remote, own = lent(settings.rpc, held), [device for device in local() if device.kind != "cpu"]
    if settings.device:
        return _named(settings.device, remote + own)
    return remote + ([d for d in own if d.kind == "gpu"] or [d for d in own if d.kind == "integrated gpu"])


def pointers(devices: list[Device]) -> ctypes.Array[ctypes.c_void_p]:
    """A null-terminated array, as llama.cpp takes devices."""
    return (POINTER * (len(devices) + 1))(*[device.pointer for device in devices])


def refreshed(devices: list[Device]) -> list[Device]:
    return [_describe(device.pointer) for device in devices]


def to_lend(names: str | None) -> list[Device]:
    """The named devices; otherwise this machine's GPUs, or its CPU if it has none."""
    _rpc_function("ggml_backend_rpc_start_server")
    own = local()
    return _named(names, own) if names else [d for d in own if "gpu" in d.kind] or [d for d in own if d.kind == "cpu"]


def serve(endpoint: str, devices: list[Device], threads: int) -> None:
    """Lend devices over RPC. It returns only if it cannot listen."""
    start = ctypes.CFUNCTYPE(None, TEXT, TEXT, SIZE, SIZE, POINTER)(_rpc_function("ggml_backend_rpc_start_server"))
    start(endpoint.encode(), None, threads, len(devices), pointers(devices))


def most_devices() -> int:
    return int(llama.llama_max_devices())
