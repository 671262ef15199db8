"""A projector and a draft model on a device with little room. The device is real, and only its free memory is not."""

from contextlib import closing
from dataclasses import replace

import pytest

from support import cli, seeing, small
from support.rpc import server
from tokenglass.configs import MIB
from tokenglass.diagnostics.traces.replay import _with_obtained_values
from tokenglass.engine import Message, Request, Settings
from tokenglass.engine.events import Loaded, Notice, Prompt
from tokenglass.engine.native import hardware
from tokenglass.engine.native.buffers import logged_buffers
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.native.log import capture_log
from tokenglass.engine.system.machine import usable
from tokenglass.engine.worker import generation
from tokenglass.engine.worker.host import Host

pytestmark = pytest.mark.skipif("RPC" not in hardware.backends(), reason="this build of llama.cpp has no RPC backend")


@pytest.fixture(scope="module")
def endpoints():
    with server() as (first, _), server() as (second, _):
        yield [first, second]


@pytest.fixture
def events():
    return []


@pytest.fixture
def host(events):
    with closing(Host(lambda event, now=False: events.append(event))) as opened:
        yield opened


@pytest.fixture
def limit(monkeypatch):
    refreshed = hardware.refreshed

    def set_free(free):
        monkeypatch.setattr(hardware, "refreshed", lambda devices: [replace(d, free=free) for d in refreshed(devices)])

    return set_free


@pytest.fixture
def seer(tiny_eyes, tmp_path, endpoints):
    """The settings of a model that has a projector of 24 MiB beside it."""
    model = small.write(tmp_path / "small.gguf")
    seeing.projector(tmp_path / "mmproj-small.gguf", "gemma3", small.WIDTH, feed_forward=96_000)
    return Settings(model=model, rpc=endpoints[0], threads=1, context=512, max_tokens=1, flash_attn="off")


def answer(host, events, settings, message):
    """What was loaded for the reply, and what llama.cpp logged meanwhile."""
    with capture_log() as log:
        generation.generate(host, Request([message], settings))
    loaded = [event for event in events if isinstance(event, Loaded)][-1]
    return loaded, log


def projector_bytes(host, log, settings):
    """What the projector that is open took on a device, by mtmd's own log."""
    buffers = logged_buffers([line for line in log if line.text.startswith("mtmd")], host.model(settings).devices)
    compute = sum(buffer.size for buffer in buffers if buffer.device != "CPU")
    return compute + host.projector(settings).stat().st_size if compute else 0


def test_the_first_image_moves_layers_out_of_the_projectors_way(host, events, limit, seer, tmp_path):
    free = 115 * MIB
    limit(free)
    text, _ = answer(host, events, seer, Message("user", "hi"))
    image, log = answer(host, events, seer, seeing.asking(seeing.noise(tmp_path / "noise.png")))
    projector = projector_bytes(host, log, seer)
    assert text.offload.layers == small.LAYERS + 1
    assert text.memory[1].total + projector > usable(free)
    assert image.offload.layers > 0
    assert image.memory[1].total + projector <= usable(free)


def test_with_room_for_both_the_first_image_loads_no_model_again(host, events, seer, tmp_path):
    answer(host, events, seer, Message("user", "hi"))
    model = host.model(seer)
    _, log = answer(host, events, seer, seeing.asking(seeing.noise(tmp_path / "noise.png")))
    assert host.model(seer) is model
    assert projector_bytes(host, log, seer)


def test_a_projector_that_would_take_most_of_the_device_stays_on_the_cpu(host, events, limit, seer, tmp_path):
    limit(60 * MIB)
    answer(host, events, seer, Message("user", "hi"))
    model = host.model(seer)
    loaded, log = answer(host, events, seer, seeing.asking(seeing.noise(tmp_path / "noise.png")))
    assert (projector_bytes(host, log, seer), host.model(seer)) == (0, model)
    prompt = [event for event in events if isinstance(event, Prompt)][-1]
    assert not _with_obtained_values(seer, loaded, prompt).mmproj_offload  # so it stays there in a replay
    assert [event.text for event in events if isinstance(event, Notice) and "projector" in event.text] == [
        "The projector runs on the CPU: no device has room for it beside the model."
    ]


def test_a_projector_that_is_named_takes_its_room_before_the_context_can_grow(host, events, seer, tmp_path):
    settings = seer.changed(mmproj=str(tmp_path / "mmproj-small.gguf"))
    _, log = answer(host, events, settings, Message("user", "hi"))
    assert projector_bytes(host, log, settings)


@pytest.mark.parametrize("device_count", [1, 2])
def test_a_draft_model_and_its_cache_are_planned_with_the_layers(
    host, limit, starter, starter_q4, endpoints, device_count
):
    free = (480 if device_count == 1 else 300) * MIB
    limit(free)
    settings = Settings(model=str(starter), rpc=",".join(endpoints[:device_count]), threads=1, context=4096, ubatch=32)
    alone = host.slot(settings).sequence.memory
    slot = host.slot(settings.changed(model_draft=str(starter_q4)))
    draft = slot.model_drafter.sequence.memory[1]
    beside = {memory.device: memory.total for memory in slot.sequence.memory}
    assert sum(memory.total for memory in alone if memory.device == draft.device) + draft.total > usable(free)
    assert 0 < beside[draft.device] <= usable(free) - draft.total


def test_inspect_counts_both(tiny_eyes, endpoints):
    eyes = tiny_eyes()
    flags = "inspect", "-m", eyes["model"], "--rpc", endpoints[1], "--json"
    alone = cli(*flags).json["memory"]
    both = cli(*flags, "--mmproj", eyes["mmproj"], "-md", eyes["model"], "--no-mmproj-offload").json["memory"]
    assert alone["companions"] == []
    assert [(each["role"], each["device"]) for each in both["companions"]] == [
        ("projector", "CPU"),
        ("draft model", "RPC0"),
    ]
    assert both["total"] - alone["total"] == sum(
        each[part] for each in both["companions"] for part in ("weights", "cache", "compute")
    )


def test_inspect_counts_them_on_the_cpu_too_and_names_one_that_does_not_load(tiny_eyes):
    eyes = tiny_eyes()
    flags = "inspect", "-m", eyes["model"], "--json"
    both = cli(*flags, "--mmproj", eyes["mmproj"], "-md", eyes["model"], "--device", "none")
    projector, draft = both.json["memory"]["companions"]
    assert (projector["device"], draft["weights"]) == ("CPU", both.json["memory"]["weights"])
    assert "no effect" not in both.stderr
    for wrong in (["--mmproj", eyes["model"]], ["-md", eyes["mmproj"]]):
        report = cli(*flags, *wrong).json
        assert (report["fits"], "does not load as this model's" in report["note"]) == (None, True)


def test_a_gpu_that_two_backends_offer_is_used_once(monkeypatch):
    def used(*offered):
        devices = [Device(name, "", name.rstrip("012"), kind, 1, 1, bus_id=bus_id) for name, kind, bus_id in offered]
        monkeypatch.setattr(hardware, "local_devices", lambda: devices)
        return [device.name for device in hardware.offload_devices(Settings())]

    nvidia = "0000:01:00.0"
    assert used(("CUDA0", "gpu", nvidia), ("Vulkan0", "gpu", nvidia), ("Vulkan1", "gpu", "0000:02:00.0")) == [
        "CUDA0",
        "Vulkan1",
    ]
    assert used(("CUDA0", "gpu", None), ("Vulkan0", "gpu", None)) == ["CUDA0", "Vulkan0"]
    assert used(("CUDA0", "gpu", nvidia), ("CUDA1", "gpu", nvidia)) == ["CUDA0", "CUDA1"]
    assert used(("ROCm0", "integrated gpu", None), ("Vulkan0", "integrated gpu", None)) == ["ROCm0"]
