"""The devices that this build can compute on, whether local or lent by an RPC server."""

import ctypes
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.errors import NoSuchDevice
from tokenglass.engine.native import ggml
from tokenglass.engine.native.ggml import POINTER, SIZE, TEXT
from tokenglass.engine.native.lib import llama
from tokenglass.engine.native.log import capture_log, first_error
from tokenglass.engine.system.builds import reinstall_command

_KINDS = {
    ggml.DEVICE_CPU: "cpu",
    ggml.DEVICE_GPU: "gpu",
    ggml.DEVICE_INTEGRATED_GPU: "integrated gpu",
    ggml.DEVICE_ACCELERATOR: "accelerator",
}
_CONNECT_SECONDS = 5
_HIGHEST_PORT = 65535

# The RPC backend's functions, which only its registry gives out.
_ADD_SERVER = "ggml_backend_rpc_add_server"
_START_SERVER = "ggml_backend_rpc_start_server"
_AddServer = ctypes.CFUNCTYPE(POINTER, TEXT)
_StartServer = ctypes.CFUNCTYPE(None, TEXT, TEXT, SIZE, SIZE, POINTER)


@dataclass
class Device:
    """A device as ggml describes it, with its memory in bytes at the time when it was asked."""

    name: str
    description: str  # host:port for an RPC server's
    backend: str
    kind: str
    free: int
    total: int
    pointer: int = field(default=0, repr=False)
    bus_id: str | None = None  # the same under each backend that offers it


def backends() -> list[str]:
    """The names of this build's backends, such as CPU, CUDA and RPC."""
    return [_backend_name(ggml.backend_reg_get(index)) for index in range(ggml.backend_reg_count())]


def local_devices() -> list[Device]:
    return [_describe(ggml.backend_dev_get(index)) for index in range(ggml.backend_dev_count())]


def rpc_devices(endpoints: str | None, in_use: Sequence[Device] = ()) -> list[Device]:
    """The devices of the RPC servers at host:port,host:port,..."""
    devices = []
    for part in (endpoints or "").split(","):
        endpoint = part.strip()
        if endpoint:
            devices += _server_devices(endpoint, in_use)
    return devices


def offload_devices(settings: Settings, in_use: Sequence[Device] = ()) -> list[Device]:
    """The devices to offload to, in llama.cpp's order: RPC servers, then GPUs."""
    if (settings.device or "").lower() in ("none", "cpu"):
        return []
    remote = rpc_devices(settings.rpc, in_use)
    local = [device for device in local_devices() if device.kind != "cpu"]
    if settings.device:
        return _select_by_name(settings.device, remote + local)
    gpus = _of_kind(local, "gpu") or _of_kind(local, "integrated gpu")
    return remote + _each_once(gpus)


def _each_once(devices: list[Device]) -> list[Device]:
    """The devices without those that an earlier backend also offers, as CUDA and Vulkan both offer an NVIDIA GPU.

    An integrated GPU may have no bus id, so only the first backend's are taken, as llama.cpp does.
    """
    kept: list[Device] = []
    for device in devices:
        if not any(_is_same(device, earlier) for earlier in kept):
            kept.append(device)
    return kept


def _is_same(device: Device, other: Device) -> bool:
    if device.backend == other.backend:  # parts of one GPU may share a bus id
        return False
    if device.kind == other.kind == "integrated gpu":
        return True
    return device.bus_id is not None and device.bus_id == other.bus_id


def refreshed(devices: list[Device]) -> list[Device]:
    """The same devices, with the memory that is free now."""
    return [_describe(device.pointer) for device in devices]


def device_array(devices: list[Device]) -> ctypes.Array[ctypes.c_void_p]:
    """A null-terminated array, as llama.cpp takes devices."""
    pointers = [device.pointer for device in devices]
    return (POINTER * (len(devices) + 1))(*pointers)


def max_devices() -> int:
    return int(llama.llama_max_devices())


def devices_to_lend(names: str | None) -> list[Device]:
    """The named devices; otherwise this machine's GPUs, or its CPU if it has none."""
    _rpc_function(_START_SERVER)  # a build without RPC is refused before anything is announced
    local = local_devices()
    if names:
        return _select_by_name(names, local)
    return _each_once(_of_kind(local, "gpu", "integrated gpu")) or _of_kind(local, "cpu")


def serve(endpoint: str, devices: list[Device], threads: int) -> None:
    """Lend devices over RPC. It returns only if it cannot listen."""
    start_server = _StartServer(_rpc_function(_START_SERVER))
    cache_folder = None
    start_server(endpoint.encode(), cache_folder, threads, len(devices), device_array(devices))


def _describe(pointer: int) -> Device:
    properties = ggml.DeviceProperties()
    ggml.backend_dev_get_props(pointer, ctypes.byref(properties))
    device = Device(
        name=properties.name.decode(),
        description=properties.description.decode(errors="replace"),
        backend=_backend_name(ggml.backend_dev_backend_reg(pointer)),
        kind=_KINDS.get(properties.type, "other"),
        free=properties.memory_free,
        total=properties.memory_total,
        pointer=pointer,
        bus_id=properties.device_id.decode().lower() if properties.device_id else None,
    )
    if device.kind == "cpu":  # ggml calls all of the machine's memory free
        device.free = psutil.virtual_memory().available
    return device


def _backend_name(registry: int) -> str:
    return str(ggml.backend_reg_name(registry).decode())


def _of_kind(devices: list[Device], *kinds: str) -> list[Device]:
    return [device for device in devices if device.kind in kinds]


def _select_by_name(names: str, offered: list[Device]) -> list[Device]:
    """The devices in a list such as "CUDA0,rpc1", in its order."""
    by_name = {device.name.lower(): device for device in offered}
    selected = []
    for part in names.split(","):
        name = part.strip().lower()
        if name not in by_name:
            choices = ", ".join(device.name for device in offered) or "none"
            raise NoSuchDevice(f"no device is named {name!r}; there are: {choices}")
        selected.append(by_name[name])
    return selected


def _rpc_function(name: str) -> int:
    """The address of one of the RPC backend's functions."""
    registry = ggml.backend_reg_by_name(b"RPC")
    if not registry:
        raise InputError(f"this build of llama.cpp has no RPC backend; get one with: {reinstall_command()}")
    return int(ggml.backend_reg_get_proc_address(registry, name.encode()))


def _server_devices(endpoint: str, in_use: Sequence[Device]) -> list[Device]:
    """Register one RPC server with ggml, and list its devices."""
    host, _, port = endpoint.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) <= _HIGHEST_PORT:
        raise InputError(f"--rpc takes host:port, not {endpoint!r}")
    add_server = _AddServer(_rpc_function(_ADD_SERVER))

    # llama.cpp would abort or hang on a server that it cannot reach. But a server answers only one client, so one that
    # is in use cannot be probed.
    if all(device.description != endpoint for device in in_use):
        try:
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise EngineError(f"cannot reach the RPC server {endpoint}: {error}") from None

    with capture_log() as log:
        registry = add_server(endpoint.encode())
    if not registry:
        raise EngineError(f"{endpoint} is not an RPC server of this llama.cpp version: {first_error(log)}")
    count = ggml.backend_reg_dev_count(registry)
    return [_describe(ggml.backend_reg_dev_get(registry, index)) for index in range(count)]
