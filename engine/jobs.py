"""Small jobs that run in the worker."""

from tokenglass.configs.schema import Settings
from tokenglass.engine import generation, offload
from tokenglass.engine.events import Loaded, Memory
from tokenglass.engine.host import Host
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.preview import Preview, Span
from tokenglass.engine.request import Request


def load(host: Host, settings: Settings) -> Loaded:
    loaded = host.chat(settings).loaded
    host.emit(loaded)
    return loaded


def reset(host: Host) -> None:
    if host.current:
        host.current.context.reset()


def preview(host: Host, request: Request) -> Preview:
    chat = host.chat(request.settings)
    vocab = chat.context.model.vocab
    rendered, _ = generation.prepare(chat, request)
    cached = generation.shared(rendered.ids, chat.context.tokens)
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


def estimate(host: Host, settings: Settings) -> tuple[list[Memory], int]:
    """The memory that these settings would take, and the layers that would be offloaded."""
    header, devices = host.header(settings), hardware.chosen(settings)
    layers = offload.wanted_layers(header, devices, settings)
    return offload.estimate(header, devices, layers, settings), layers
