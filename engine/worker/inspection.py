"""The job that tells what a model file is, and how much memory it would need."""

from dataclasses import replace
from typing import Any

from tokenglass.configs import InputError, Settings
from tokenglass.engine.models.gguf.cursor import Array
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.sources.model_names import known_name
from tokenglass.engine.native import hardware
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.shortage import Fit, Shortage
from tokenglass.engine.system.machine import free_memory
from tokenglass.engine.worker import fit, offload
from tokenglass.engine.worker.companions import DRAFT_MODEL, PROJECTOR
from tokenglass.engine.worker.contents import json_value
from tokenglass.engine.worker.lab import Lab

_HOST = "CPU"


def inspect(lab: Lab, settings: Settings) -> dict[str, Any]:
    """All that `tokenglass inspect` shows, except the tensors. No weights are loaded."""
    header = lab.header(settings)
    if settings.mmproj:
        lab.expect_images(settings)
    settings = lab.advised(settings)
    pieces = _vocabulary(header)
    template = header.metadata.get("tokenizer.chat_template")
    advice = lab.advice(settings)
    return {
        "name": header.name,
        "title": known_name(settings.model or "", header),
        "path": str(header.path),
        "fingerprint": header.fingerprint,
        "architecture": header.architecture,
        "quantisation": header.quantisation,
        "parameters": header.parameters,
        "size": header.size,
        "layers": json_value(header.get("block_count")),
        "trained_context": json_value(header.get("context_length")),
        "vocabulary": len(pieces),
        "special_tokens": _special_tokens(header, pieces),
        "template": template if isinstance(template, str) else None,
        "advice": {name: {"value": value, "origin": origin} for name, (value, origin) in advice.values.items()},
        "notices": advice.notices,
        **_memory_and_offload(lab, header, settings),
        "metadata": {key: json_value(value) for key, value in header.metadata.items()},
    }


def fit_in_place_of(lab: Lab, settings: Settings, held: dict[str, int]) -> Fit:
    """What a model is for, and whether it would fit once another had let go of the bytes `held` on each device."""
    header = lab.header(settings)
    if header.kind in ("projector", "adapter") or settings.rpc:  # an RPC server has one client, and that is the other
        return Fit(header.kind)
    settings = lab.advised(settings)
    devices = _devices_after_release(settings, held)
    companions, room, layers = lab.planner.place(settings, devices)
    estimate = offload.estimate(header, room, layers, settings)
    free = fit.Planner(header, devices, layers, settings, companions).free
    free[_HOST] += held.get(_HOST, 0)
    needs = companions.added_to(estimate.memory)
    fits = all(needed <= free[device] for device, needed in needs.items())
    return Fit(header.kind, fits, sum(needs.values()), estimate.context, estimate.offload if devices else None)


def free_in_place_of(lab: Lab, settings: Settings, held: dict[str, int]) -> int | None:
    """The bytes that the CPU and the devices would then have free together."""
    if settings.rpc:
        return None
    return free_memory() + held.get(_HOST, 0) + sum(device.free for device in _devices_after_release(settings, held))


def _devices_after_release(settings: Settings, held: dict[str, int]) -> list[Device]:
    return [
        replace(device, free=device.free + held.get(device.name, 0)) for device in hardware.offload_devices(settings)
    ]


def shortage_on_cpu(lab: Lab, settings: Settings, context: int) -> Shortage | None:
    """What the model lacks on this machine's CPU with a context of any size, and what would fit."""
    planner = fit.Planner(lab.header(settings), [], 0, settings)
    planner.context = context
    return planner.shortage(planner.needs())


def _vocabulary(header: Header) -> list[Any]:
    """The file's tokens as it spells them. There are none if the key is missing or is not a list."""
    pieces = header.metadata.get("tokenizer.ggml.tokens")
    if isinstance(pieces, Array):
        return pieces.read()
    return pieces if isinstance(pieces, list) else []


def _special_tokens(header: Header, pieces: list[Any]) -> dict[str, dict[str, Any]]:
    """By role, such as "eos", the tokens that the metadata names."""
    special_tokens = {}
    for key, token in header.metadata.items():
        if key.endswith("_token_id") and isinstance(token, int) and 0 <= token < len(pieces):
            role = key.removeprefix("tokenizer.ggml.").removesuffix("_token_id")
            special_tokens[role] = {"id": token, "piece": pieces[token]}
    return special_tokens


def _memory_and_offload(lab: Lab, header: Header, settings: Settings) -> dict[str, Any]:
    """The estimate of what loading would take, or a note on why there is none."""
    devices = hardware.offload_devices(settings)
    try:
        companions, room, layers = lab.planner.place(settings, devices)
        estimate = offload.estimate(header, room, layers, settings)
    except InputError as error:
        return _no_estimate(str(error))
    for role, file in ((PROJECTOR, settings.mmproj), (DRAFT_MODEL, settings.model_draft)):
        if file and role not in companions.memory:
            return _no_estimate(f"{file} does not load as this model's {role}", estimate.offload.note)
    planner = fit.Planner(header, devices, layers, settings, companions)
    needs = companions.added_to(estimate.memory)
    layers_by_device = estimate.offload.spans()
    totals = {
        "estimated": True,
        "context": estimate.context,
        "weights": sum(memory.weights for memory in estimate.memory),
        "cache": sum(memory.cache for memory in estimate.memory),
        "compute": sum(memory.compute for memory in estimate.memory),
        "total": sum(needs.values()),
        "companions": [{"role": role, **vars(memory)} for role, memory in companions.memory.items()],
        "devices": [
            {**vars(memory), "layers": layers_by_device.get(memory.device), "free": planner.free[memory.device]}
            for memory in estimate.memory
        ],
    }
    shortage = planner.shortage(needs)
    return {
        "memory": totals,
        "offload": estimate.offload,
        "fits": shortage is None,
        "shortage": str(shortage) if shortage else None,
        "would_fit": shortage.remedies if shortage else [],
        "note": estimate.offload.note,
    }


def _no_estimate(reason: str, offload_note: str | None = None) -> dict[str, Any]:
    note = f"No memory estimate: {reason}. {offload_note or ''}".rstrip()
    return {"memory": None, "offload": None, "fits": None, "shortage": None, "would_fit": [], "note": note}
