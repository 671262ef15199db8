"""Small jobs that run in the worker."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

from tokenglass.configs import InputError, Settings
from tokenglass.engine import tiles
from tokenglass.engine.events import Loaded, Notice
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.sources import original
from tokenglass.engine.native import hardware, lib
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.request import Request
from tokenglass.engine.system.machine import usable_cores
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.preview import Preview, Span
from tokenglass.engine.worker.host import Host
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import PrefillPlan


def load(host: Host, settings: Settings, notices: bool = True) -> Loaded:
    """Open the model and the context that will serve requests. Without `notices`, those wait for the first reply."""
    slot = host.slot(settings)
    request = host.advised_request(Request([], settings))
    return slot.announce(request, notices=notices)


def load_model(host: Host, settings: Settings) -> None:
    """Open the model, and no context."""
    host.model(settings)


def header(host: Host, settings: Settings) -> Header:
    return host.header(settings)


def checksum(host: Host, settings: Settings) -> str:
    """The SHA-256 of each of the model's files, as a model hub shows it."""
    digests = []
    for path in host.header(settings).files:
        host.progress("Taking the checksum")
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


def source(host: Host, settings: Settings) -> str | None:
    """The checkpoint that the model's file names as its source."""
    try:
        return original.named_in(host.header(settings))
    except InputError:
        return None


def add_images(host: Host, images: list[Image]) -> None:
    """Keep these images, for prompts that name them only by the ids of their tiles."""
    for image in images:
        host.images.add(image)


def reset(host: Host) -> None:
    """Empty the cache."""
    slot = host.open_slot
    if slot:
        slot.sequence.reset()
        slot.saved_state.forget_conversation()


def preview(host: Host, request: Request) -> Preview:
    """The prompt that a request would send, and how much of it is cached."""
    slot = host.slot_for(request)
    prepared = slot.prepare(host.advised_request(request))
    plan = prepared.plan
    spans = _preview_spans(plan, slot.sequence.vocab)
    return Preview(spans, len(plan.ids), plan.keep, prepared.rendered.dropped, slot.growth.limit)


@dataclass
class _UndecodedSpan:
    data: bytearray
    special: bool
    cached: bool


def _preview_spans(plan: PrefillPlan, vocab: Vocab) -> list[Span]:
    """A span for each control token and each tile, and for the text between them, which is cut where the cache ends."""
    special_tokens = set(vocab.specials.values())
    spans: list[_UndecodedSpan] = []
    for start, end in tiles.spans(plan.ids, size=1):
        token = plan.ids[start]
        is_tile = token < 0
        special = is_tile or token in special_tokens
        cached = start < plan.keep
        data = f"[image: {end - start} rows]".encode() if is_tile else vocab.bytes_of(token)
        if spans and not special and not spans[-1].special and spans[-1].cached == cached:
            spans[-1].data += data
        else:
            spans.append(_UndecodedSpan(bytearray(data), special, cached))
    return [Span(span.data.decode(errors="backslashreplace"), span.special, span.cached) for span in spans]


def count(host: Host, settings: Settings, text: str) -> int:
    """The number of tokens in a text."""
    return len(host.slot(settings).sequence.vocab.encode(text))


def device_memory(host: Host) -> dict[str, tuple[int, int]]:
    """The free and total bytes of each device that the open slot uses."""
    slot = host.open_slot
    if not slot:
        return {}
    return {device.name: (device.free, device.total) for device in hardware.refreshed(slot.sequence.model.devices)}


def build(lab: Lab) -> str:
    """The version of llama.cpp, and the features that it was compiled with."""
    return lib.build()


def devices(host: Host, rpc: str | None) -> dict[str, Any]:
    """This build, its backends, and the devices of this machine and of these RPC servers."""
    rows = []
    for device in hardware.local_devices() + hardware.rpc_devices(rpc):
        row = asdict(device)
        del row["pointer"]
        rows.append(row)
    return {"build": lib.build(), "backends": hardware.backends(), "devices": rows}


def lend(host: Host, endpoint: str, names: str | None, threads: int | None) -> None:
    """Be an RPC server for these devices. It returns only if it cannot listen."""
    lent_devices = hardware.devices_to_lend(names)
    device_names = ", ".join(device.name for device in lent_devices)
    host.emit(Notice(f"Lending {device_names} on {endpoint}."), now=True)
    hardware.serve(endpoint, lent_devices, threads or usable_cores())
