"""How much memory a configuration needs on each device, and how many layers therefore fit."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from tokenglass.configs import MIB, SPECS, Settings, forms
from tokenglass.engine.events import Log, Memory, Offload
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native import overrides
from tokenglass.engine.native.buffers import empty_memory
from tokenglass.engine.native.context import Context
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.system.gpus import gpus_present
from tokenglass.engine.system.machine import usable
from tokenglass.engine.worker.model import Model

LONGEST_ESTIMATE = 65536  # tokens: even an estimate allocates a record for each, and from here on memory is linear

_PLACEMENT_SETTINGS = ("cpu_moe", "n_cpu_moe", "override_tensor", "kv_offload")
_BLOCK_TENSOR = re.compile(r"blk\.(?P<layer>\d+)\.")

# What the log says of each cache: the device of each of its layers, then its size.
_CACHE_LAYER_LINE = re.compile(r"layer +\d+: dev = (?P<device>\S+)")
_CACHE_SIZE_LINE = re.compile(r"size = +(?P<mib>[\d.]+) MiB \( *\d+ cells")


class Estimate(NamedTuple):
    """What a model and its context would take, if they were loaded."""

    memory: list[Memory]  # the CPU's first
    offload: Offload
    context: int | None  # None for an encoder, whose buffers depend on its input


def layer_count(header: Header) -> int:
    """The number of layers that can be offloaded: the blocks and the output layer."""
    blocks = header.get("block_count", 0)
    return blocks + 1 if isinstance(blocks, int) else 1


def estimate(header: Header, devices: list[Device], layers: int, settings: Settings) -> Estimate:
    """The memory that each device would need with `layers` offloaded.

    llama.cpp plans the placement, cache and compute buffers without allocating them. The file gives the weights.
    """
    memory = empty_memory(devices)
    context_size = None
    tensor_split = settings.tensor_split if devices else None
    with closing(Model(header, devices, layers, tensor_split, progress=None, settings=settings)) as model:
        offload = obtained(model, settings)
        if model.generates:
            with closing(Context(model, settings)) as context:
                context_size = context.size
                for planned in context.memory():
                    memory[planned.device].compute = planned.compute
                for device, cache_bytes in _cache_by_device(context.log).items():
                    memory.get(device, memory["CPU"]).cache += cache_bytes
    rules = overrides.placement_rules(settings, devices)
    for device, weight_bytes in _weights_by_device(header, offload.placement, rules).items():
        memory[device].weights = weight_bytes
    return Estimate(list(memory.values()), offload, context_size)


def _cache_by_device(log: list[Log]) -> Counter[str]:
    """The bytes of cache on each device, taking all the layers of one cache to be equally large."""
    cache_bytes = Counter[str]()
    layer_devices = []
    for line in log:
        layer = _CACHE_LAYER_LINE.search(line.text)
        if layer:
            layer_devices.append(layer["device"])
            continue
        total = _CACHE_SIZE_LINE.search(line.text)
        if total:
            for device in layer_devices:
                cache_bytes[device] += round(float(total["mib"]) * MIB / len(layer_devices))
            layer_devices = []
    return cache_bytes


def _weights_by_device(header: Header, placement: list[str], rules: list[tuple[str, str]]) -> Counter[str]:
    """The bytes of weights on each device, given the device of each layer and the rules that override it."""
    output_is_tied = all(tensor.name != "output.weight" for tensor in header.tensors)
    weight_bytes = Counter[str]()
    for tensor in header.tensors:
        for device in _devices_holding(tensor.name, placement, rules, output_is_tied=output_is_tied):
            weight_bytes[device] += tensor.nbytes
    return weight_bytes


def _devices_holding(
    tensor_name: str, placement: list[str], rules: list[tuple[str, str]], *, output_is_tied: bool
) -> set[str]:
    """The devices on which llama.cpp would put a tensor."""
    for pattern, device in rules:
        if re.search(pattern, tensor_name):
            return {device}
    block = _BLOCK_TENSOR.match(tensor_name)
    if block and int(block["layer"]) < len(placement):
        return {placement[int(block["layer"])]}
    if tensor_name.startswith("output"):
        return {placement[-1]}
    if output_is_tied and tensor_name == "token_embd.weight":  # it is copied to the output layer's device
        return {"CPU", placement[-1]}
    return {"CPU"}  # where inputs stay


def fits(header: Header, devices: list[Device], layers: int, settings: Settings) -> bool:
    """Whether the weights, cache and compute buffers of this many layers fit in the devices' free memory."""
    return holds(devices, estimate(header, devices, layers, settings))


def holds(devices: list[Device], planned: Estimate) -> bool:
    """Whether each device has the memory for its part of an estimate."""
    room = {device.name: usable(device.free) for device in devices}
    _cpu, *needs = planned.memory
    return all(need.total <= room[need.device] for need in needs)


def fitting_layers(header: Header, devices: list[Device], settings: Settings) -> int:
    """The most layers that fit."""

    def too_many(layers: int) -> bool:
        return not fits(header, devices, layers, settings)

    total = layer_count(header)
    if not too_many(total):
        return total
    fewest_too_many = bisect_left(range(total), x=True, lo=1, key=too_many)
    return max(0, fewest_too_many - 1)


def wanted_layers(header: Header, devices: list[Device], settings: Settings) -> int:
    """How many layers -ngl asks to offload to these devices."""
    if not devices:
        return 0
    if settings.gpu_layers == "auto":
        return fitting_layers(header, devices, settings)
    return as_count(settings.gpu_layers, layer_count(header))


def as_count(requested: int | str, total: int) -> int:
    """A value of -ngl as a number of layers. A word or a negative number means all of them."""
    if isinstance(requested, int) and requested >= 0:
        return min(requested, total)
    return total


def obtained(model: Model, settings: Settings) -> Offload:
    """The offload that llama.cpp made, beside what was requested, with a note on any difference."""
    offloaded = len([device for device in model.placement if device != "CPU"])
    notes = [*_missing_layer_notes(model, settings, offloaded), *_idle_setting_notes(model, settings)]
    return Offload(
        requested=settings.gpu_layers,
        layers=offloaded,
        total=len(model.placement),
        placement=model.placement,
        note=" ".join(notes) or None,
    )


def _missing_layer_notes(model: Model, settings: Settings, offloaded: int) -> Iterator[str]:
    """Why the number of offloaded layers is not what was requested, if it is not."""
    requested = settings.gpu_layers
    total = len(model.placement)
    if requested != "auto":
        if offloaded != as_count(requested, total):
            cause = "" if model.devices else ": there is no GPU or RPC device in use (see `tokenglass devices`)"
            yield f"Offload of {requested} layers was requested, but {offloaded} of {total} were offloaded{cause}."
    elif model.devices:
        if offloaded < total:
            yield f"Only {offloaded} of {total} layers fit in the devices' free memory."
    elif not settings.device:
        makers = gpus_present()
        if makers:
            yield f"This build cannot use the {' or '.join(makers)} GPU; see `tokenglass devices`."


def _idle_setting_notes(model: Model, settings: Settings) -> Iterator[str]:
    """The settings about placement that were given, and changed nothing."""
    if not model.devices:
        if settings.rpc or settings.tensor_split:
            yield "--rpc and --tensor-split have no effect: no device is in use."
        given = [name for name in _PLACEMENT_SETTINGS if getattr(settings, name) != SPECS[name].default]
        if given:
            yield f"No device is in use, so these have no effect: {', '.join(given)}."
        return
    if (settings.cpu_moe or settings.n_cpu_moe) and not _finds_tensor(overrides.EXPERT_TENSORS, model.header):
        yield "--cpu-moe and --n-cpu-moe have no effect: this model has no experts."
    for pattern, _ in forms.placements(*settings.override_tensor):
        if not _finds_tensor(pattern, model.header):
            yield f"--override-tensor {pattern} finds no tensor."


def _finds_tensor(pattern: str, header: Header) -> bool:
    return any(re.search(pattern, tensor.name) for tensor in header.tensors)
