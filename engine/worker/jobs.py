"""Small jobs that run in the worker."""

import hashlib
from contextlib import suppress
from typing import Any

from tokenglass.configs import InputError, Settings
from tokenglass.engine.events import Loaded, Notice
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.sources import original
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.native import lib
from tokenglass.engine.request import Request
from tokenglass.engine.system.machine import usable_cores
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.preview import Preview, Span
from tokenglass.engine.tiles import spans as calls
from tokenglass.engine.worker.host import Host


def load(host: Host, settings: Settings, notices: bool = True) -> Loaded:
    return host.chat(settings).announce(host.following(Request([], settings)), notices)


def load_model(host: Host, settings: Settings) -> None:
    host.model(settings)


def header(host: Host, settings: Settings) -> Header:
    return host.header(settings)


def checksum(host: Host, settings: Settings) -> str:
    """The SHA-256 of each of the model's files, as a model hub shows it."""
    found = []
    for path in host.header(settings).files:
        host.progress("Taking the checksum")
        with path.open("rb") as file:
            found.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(found)


def source(host: Host, settings: Settings) -> str | None:
    """The checkpoint that the model's file names as its source."""
    with suppress(InputError):
        return original.named_in(host.header(settings))
    return None


def show(host: Host, images: list[Image]) -> None:
    for image in images:
        host.gallery.add(image)


def reset(host: Host) -> None:
    if host.current:
        host.current.sequence.reset()
        host.current.resuming.forget()


def preview(host: Host, request: Request) -> Preview:
    chat = host.chat(request.settings)
    vocab, (rendered, _, plan) = chat.sequence.vocab, chat.prepare(host.following(request))
    special = set(vocab.specials.values())
    runs: list[tuple[bool, bool, bytearray]] = []
    for position, end in calls(plan.ids, 1):
        kind = (token := plan.ids[position]) in special or token < 0, position < plan.keep
        if not runs or runs[-1][:2] != kind or kind[0]:
            runs.append((*kind, bytearray()))
        runs[-1][2].extend(vocab.bytes_of(token) if token >= 0 else f"[image: {end - position} rows]".encode())
    spans = [Span(data.decode(errors="backslashreplace"), *kind) for *kind, data in runs]
    return Preview(spans, len(plan.ids), plan.keep, rendered.dropped, chat.growth.limit)


def count(host: Host, settings: Settings, text: str) -> int:
    return len(host.chat(settings).sequence.vocab.encode(text))


def template_variables(host: Host, source: str, settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """What a server's template is to be given, and what it would not read. Only here can a template be timed out."""
    return conventions(source).variables(settings), list(conventions(source).idle(settings))


def device_memory(host: Host) -> dict[str, tuple[int, int]]:
    devices = hardware.refreshed(host.current.sequence.model.devices) if host.current else []
    return {device.name: (device.free, device.total) for device in devices}


def devices(host: Host, rpc: str | None) -> dict[str, Any]:
    found = hardware.local() + hardware.lent(rpc)
    rows = [{key: value for key, value in vars(device).items() if key != "pointer"} for device in found]
    return {"build": lib.build(), "backends": hardware.backends(), "devices": rows}


def lend(host: Host, endpoint: str, names: str | None, threads: int | None) -> None:
    lent = hardware.to_lend(names)
    host.emit(Notice(f"Lending {', '.join(device.name for device in lent)} on {endpoint}."), now=True)
    hardware.serve(endpoint, lent, threads or usable_cores())
