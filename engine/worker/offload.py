"""How much memory a configuration needs on each device, and how many layers therefore fit."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import psutil

from tokenglass.configs import SPECS, Settings, forms, size
from tokenglass.engine.events import Log, Memory, Offload
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native import overrides
from tokenglass.engine.native.context import Context
from tokenglass.engine.native.devices import Device
from tokenglass.engine.system.builds import gpus_present
from tokenglass.engine.system.machine import free_memory
from tokenglass.engine.worker.model import Model

_PLACING = ("cpu_moe", "n_cpu_moe", "override_tensor", "kv_offload")
_CACHE_LAYER = re.compile(r"layer +\d+: dev = (\S+)")
_CACHE_SIZE = re.compile(r"size = +([\d.]+) MiB \( *\d+ cells")


def layer_count(header: Header) -> int:
    """The blocks and the output layer."""
    blocks = header.get("block_count", 0)
    return blocks + 1 if isinstance(blocks, int) else 1


class Plan(NamedTuple):
    memory: list[Memory]  # the CPU's first
    offload: Offload
    context: int | None  # None for an encoder, whose buffers depend on its input


def estimate(header: Header, devices: list[Device], layers: int, settings: Settings) -> Plan:
    """llama.cpp plans the placement, cache and compute buffers without allocating; the file gives the weights."""
    with closing(Model(header, devices, layers, settings.tensor_split if devices else None, None, settings)) as model:
        memory = {name: Memory(name) for name in ("CPU", *(device.name for device in devices))}
        report, length = obtained(model, settings), None
        if model.generates:
            with closing(Context(model, settings)) as context:
                length = context.size
                for planned in context.memory():
                    memory[planned.device].compute = planned.compute
                for device, count in _cache_shares(context.log):
                    memory.get(device, memory["CPU"]).cache += count
        placement = model.placement
    tied = all(tensor.name != "output.weight" for tensor in header.tensors)
    placed = overrides.rules(settings, devices)
    for tensor in header.tensors:
        block = re.match(r"blk\.(\d+)\.", tensor.name)
        if forced := next((device for pattern, device in placed if re.search(pattern, tensor.name)), None):
            homes = {forced}
        elif block and int(block[1]) < len(placement):
            homes = {placement[int(block[1])]}
        elif tensor.name.startswith("output"):
            homes = {placement[-1]}
        else:  # inputs stay on the CPU; a table that doubles as the output is copied to that layer's device
            homes = {"CPU", placement[-1]} if tied and tensor.name == "token_embd.weight" else {"CPU"}
        for home in homes:
            memory[home].weights += tensor.nbytes
    return Plan(list(memory.values()), report, length)


def _cache_shares(log: list[Log]) -> list[tuple[str, int]]:
    """Each cache logs its layers' devices, then its size."""
    shares, devices = [], []
    for line in log:
        if layer := _CACHE_LAYER.search(line.text):
            devices.append(layer[1])
        elif total := _CACHE_SIZE.search(line.text):
            shares += [(device, round(float(total[1]) * 2**20 / len(devices))) for device in devices]
            devices = []
    return shares


def usable(free: int) -> int:
    return free - min(free // 10, 1 << 30)  # drivers need some for themselves


def fitting_layers(header: Header, devices: list[Device], settings: Settings) -> int:
    """The most layers whose weights, cache and compute buffers fit in the devices' free memory."""
    room = {device.name: usable(device.free) for device in devices}

    def too_many(layers: int) -> bool:
        return any(m.total > room[m.device] for m in estimate(header, devices, layers, settings).memory[1:])

    total = layer_count(header)
    return total if not too_many(total) else max(0, bisect_left(range(total), True, lo=1, key=too_many) - 1)


def wanted_layers(header: Header, devices: list[Device], settings: Settings) -> int:
    if not devices:
        return 0
    if settings.gpu_layers == "auto":
        return fitting_layers(header, devices, settings)
    return _as_count(settings.gpu_layers, layer_count(header))


def _as_count(asked: int | str, total: int) -> int:
    return min(asked, total) if isinstance(asked, int) and asked >= 0 else total


def host_shortage(header: Header, devices: list[Device], layers: int, settings: Settings) -> str | None:
    """Why the context cannot fit in this machine's memory. The system would kill the process, not refuse it."""
    host, room = estimate(header, devices, layers, settings).memory[0], free_memory()
    if host.cache <= room + psutil.swap_memory().free:
        return None
    context = settings.context or header.get("context_length")
    fits = int(context * max(0, usable(room) - host.weights) / (host.cache + host.compute)) // 256 * 256
    advice = f"-c {fits} would fit" if fits else "try a smaller model"
    return f"a context of {context} needs {size(host.cache)} of cache and {size(room)} is free: {advice}"


def what_fits(header: Header, devices: list[Device], settings: Settings) -> str:
    """Advice after a failed allocation."""
    if not devices:
        return host_shortage(header, devices, 0, settings) or "try a smaller -c, -ub or model"
    free = ", ".join(f"{device.name} has {size(device.free)} free" for device in devices)
    fitting = fitting_layers(header, devices, settings)
    if fitting >= wanted_layers(header, devices, settings):
        return f"{free}, which should be enough: look for another user of it, or try a smaller -ngl or -c"
    return f"{free}: -ngl {fitting} would fit"


def obtained(model: Model, settings: Settings) -> Offload:
    """Requested against obtained. Placement is what llama.cpp assigned, not what it was asked for."""
    asked, total = settings.gpu_layers, len(model.placement)
    report = Offload(asked, sum(device != "CPU" for device in model.placement), total, model.placement)
    if asked == "auto":
        if model.devices and report.layers < total:
            report.note = f"Only {report.layers} of {total} layers fit in the devices' free memory."
        elif not model.devices and not settings.device and (makers := gpus_present()):
            report.note = f"This build cannot use the {' or '.join(makers)} GPU; see `tokenglass devices`."
    elif report.layers != _as_count(asked, total):
        cause = "" if model.devices else ": there is no GPU or RPC device in use (see `tokenglass devices`)"
        report.note = f"Offload of {asked} layers was requested, but {report.layers} of {total} were offloaded{cause}."
    report.note = " ".join(filter(None, [report.note, *_idle(model, settings)])) or None
    return report


def _idle(model: Model, settings: Settings) -> Iterator[str]:
    names = [tensor.name for tensor in model.header.tensors]
    if not model.devices:
        if settings.rpc or settings.tensor_split:
            yield "--rpc and --tensor-split have no effect: no device is in use."
        if given := [name for name in _PLACING if getattr(settings, name) != SPECS[name].default]:
            yield f"No device is in use, so these have no effect: {', '.join(given)}."
        return
    if (settings.cpu_moe or settings.n_cpu_moe) and not any(re.search(overrides.EXPERTS, name) for name in names):
        yield "--cpu-moe and --n-cpu-moe have no effect: this model has no experts."
    for pattern, _ in forms.placements(*settings.override_tensor):
        if not any(re.search(pattern, name) for name in names):
            yield f"--override-tensor {pattern} finds no tensor."
