"""Small jobs that run in the worker."""

from typing import Any

from tokenglass.configs.schema import Settings
from tokenglass.engine import generation
from tokenglass.engine.events import Loaded, Notice
from tokenglass.engine.host import Host
from tokenglass.engine.machine import usable_cores
from tokenglass.engine.models.header import Header
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.native import lib
from tokenglass.engine.prefix import shared
from tokenglass.engine.preview import Preview, Span
from tokenglass.engine.request import Request


def load(host: Host, settings: Settings) -> Loaded:
    loaded = host.chat(settings).loaded
    host.emit(loaded)
    return loaded


def load_model(host: Host, settings: Settings) -> None:
    host.model(settings)


def header(host: Host, settings: Settings) -> Header:
    return host.header(settings)


def reset(host: Host) -> None:
    if host.current:
        host.current.context.reset()


def preview(host: Host, request: Request) -> Preview:
    chat = host.chat(request.settings)
    vocab = chat.context.model.vocab
    rendered, _ = generation.prepare(chat, request)
    cached = shared(rendered.ids, chat.context.tokens)
    special = set(vocab.specials.values())
    runs: list[tuple[bool, bool, bytearray]] = []
    for position, token in enumerate(rendered.ids):
        kind = token in special, position < cached
        if not runs or runs[-1][:2] != kind or token in special:
            runs.append((*kind, bytearray()))
        runs[-1][2].extend(vocab.bytes_of(token))
    spans = [Span(data.decode(errors="backslashreplace"), *kind) for *kind, data in runs]
    return Preview(spans, len(rendered.ids), cached, rendered.dropped, chat.context.size)


def count(host: Host, settings: Settings, text: str) -> int:
    return len(host.chat(settings).context.model.vocab.encode(text))


def device_memory(host: Host) -> dict[str, tuple[int, int]]:
    devices = hardware.refreshed(host.current.context.model.devices) if host.current else []
    return {device.name: (device.free, device.total) for device in devices}


def devices(host: Host, rpc: str | None) -> dict[str, Any]:
    found = hardware.local() + hardware.lent(rpc)
    rows = [{key: value for key, value in vars(device).items() if key != "pointer"} for device in found]
    return {"build": lib.build(), "backends": hardware.backends(), "devices": rows}


def lend(host: Host, endpoint: str, names: str | None, threads: int | None) -> None:
    lent = hardware.to_lend(names)
    host.emit(Notice(f"Lending {', '.join(device.name for device in lent)} on {endpoint}."), now=True)
    hardware.serve(endpoint, lent, threads or usable_cores())
