"""Offload to real devices: RPC servers on loopback."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest

from support import cli
from support.rpc import free_port, server
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Engine, EngineError, InputError, Message, Request, Settings
from tokenglass.engine.events import Token
from tokenglass.engine.job import JobModule
from tokenglass.engine.native import hardware
from tokenglass.engine.system import builds, gpus
from tokenglass.engine.worker import fit, offload
from tokenglass.engine.worker.companions import Companions
from tokenglass.engine.worker.handles import inspection
from tokenglass.engine.worker.host import Host

pytestmark = pytest.mark.skipif("RPC" not in hardware.backends(), reason="this build of llama.cpp has no RPC backend")


@pytest.fixture(scope="module")
def endpoints():
    with ExitStack() as stack:
        yield [stack.enter_context(server())[0] for _ in range(2)]


def test_the_starter_splits_across_two_servers_and_agrees_with_the_cpu(starter, endpoints):
    values = {"rpc": ",".join(endpoints), "gpu_layers": 12, "tensor_split": "1,2", "context": 1024}
    with Engine(model=str(starter), threads=1, temperature=0, max_tokens=6, flash_attn="off", **values) as engine:
        planned = engine.call(inspection.inspect, engine.settings)["memory"]["devices"]
        split = engine.chat("What is the capital of France?")
        assert split.loaded.offload.spans() == {"CPU": "0-18", "RPC0": "19-22", "RPC1": "23-30"}
        assert set(engine.device_memory()) == {"RPC0", "RPC1"}
        for estimate, obtained in zip(planned, split.loaded.memory, strict=True):
            assert obtained.device == estimate["device"]
            for part in ("weights", "cache", "compute"):
                assert estimate[part] == pytest.approx(getattr(obtained, part), rel=0.1), (obtained.device, part)
        local = engine.chat("What is the capital of France?", device="none")
    assert (local.loaded.offload.layers, local.ids) == (0, split.ids)
    assert [t.logprob for t in split.tokens] == pytest.approx([t.logprob for t in local.tokens], abs=0.05)


def test_experts_tensors_and_the_cache_stay_where_they_are_told(tiny, endpoints):
    matrix = 4 * 64 * 64 * 4  # the bytes of one layer's experts of one kind

    def on_device(**values):
        settings = engine.settings.changed(values)
        planned = engine.call(inspection.inspect, settings)["memory"]["devices"][1]
        reply = engine.chat("hello", **values)
        memory = reply.loaded.memory[1]
        assert (planned["weights"], planned["cache"]) == pytest.approx((memory.weights, memory.cache), abs=11_000)
        return round(memory.weights / matrix), bool(memory.cache), reply.ids, reply.notices

    with Engine(model=tiny(experts=True), threads=1, rpc=endpoints[0], max_tokens=4, temperature=0) as engine:
        whole, _, ids, _ = on_device()
        assert on_device(cpu_moe=True) == (whole - 12, True, ids, [])
        assert on_device(n_cpu_moe=1) == (whole - 3, True, ids, [])
        assert on_device(override_tensor=r"blk\.[01]\.ffn_up_exps=cpu") == (whole - 2, True, ids, [])
        assert on_device(gpu_layers=0, override_tensor="down_exps=RPC0")[0] == 4
        assert on_device(kv_offload=False) == (whole, False, ids, [])
        assert "finds no tensor" in on_device(override_tensor="expz=CPU")[3][0]


def test_auto_offloads_everything_that_fits_and_device_chooses(tiny, endpoints):
    with Engine(model=tiny(), threads=1, rpc=",".join(endpoints), device="rpc1", max_tokens=1) as engine:
        assert engine.load().offload.spans() == {"RPC1": "0-4"}
        with pytest.raises(InputError, match="no device is named 'cuda7'; there are: RPC0, RPC1"):
            engine.chat("hi", device="CUDA7")
        with pytest.raises(InputError, match="2 shares, but 1 devices"):
            engine.chat("hi", tensor_split="1,1")


def fits(host, settings, free):
    """A job: the layers that auto picks for a device with this much free, and its need at that count and one more."""
    header = host.header(settings)
    small = [replace(hardware.offload_devices(settings)[0], free=free)]
    layers = offload.fitting_layers(header, small, settings)
    needs = [offload.estimate(header, small, count, settings).memory[1].total for count in (layers, layers + 1)]
    return layers, needs, fit.what_fits(header, small, settings.changed(gpu_layers="all"), Companions())


def test_auto_stops_where_the_device_is_full(starter, endpoints, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", f"{request.path.parents[2]}{os.pathsep}{request.path.parent}")
    with Engine() as engine:
        layers, needs, advice = engine.call(
            JobModule("test_offload").fits, Settings(model=str(starter), rpc=endpoints[0]), 2**27
        )
    assert needs[0] <= 0.9 * 2**27 < needs[1]
    assert f"-ngl {layers} would fit" in advice


def test_a_fault_on_one_offloaded_layer_is_bisected(tiny, endpoints, plant):
    plant("layer=2 offloaded")
    with Engine(model=tiny(), threads=1, rpc=endpoints[0], max_tokens=4, context=256, seed=1) as engine:
        (result,) = examine(engine, engine.settings, ["backend.offload"], True)
        assert (result.status, result.evidence["first_layer"], result.advice) == ("fail", 2, "Avoid it with -ngl 2.")
        found = explain(engine, record(engine, Recording(request=Request([Message("user", "hi")], engine.settings))))
    assert (found.verdict, found.setting, found.first_layer, found.flag) == ("runtime", "gpu_layers", 2, "-ngl 2")
    difference = cli("diff", "-m", tiny(), "-t", 1, "--rpc", endpoints[0], "--tokens", 40, "--json").json
    assert difference["first_bad_offloaded_layer"] == difference["first_layer"] == 2


def test_healthy_offload_passes(tiny, endpoints):
    with Engine(model=tiny(), threads=1, rpc=endpoints[0], context=256) as engine:
        results = list(examine(engine, engine.settings, ["state", "length", "backend.offload"], True))
    assert [each.id for each in results if each.status != "pass"] == ["state.cancel"]
    assert (len(results), results[6].status, "before it could be cancelled" in results[6].summary) == (9, "skip", True)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="it needs a memory limit on another process")
def test_a_failed_allocation_is_an_error_with_advice(starter):
    with server() as (endpoint, process), Engine(model=str(starter), rpc=endpoint, gpu_layers="all") as engine:
        (worker,) = psutil.Process(process.pid).children()
        worker.rlimit(psutil.RLIMIT_AS, [worker.memory_info().vms + 2**26] * 2)
        with pytest.raises(EngineError, match=r"alloc.*RPC0 has .* free"):
            engine.load()


def test_an_unreachable_server_is_named(tiny):
    endpoint = f"127.0.0.1:{free_port()}"
    result = cli("run", "-m", tiny(), "--rpc", endpoint, "hi")
    assert (result.returncode, f"cannot reach the RPC server {endpoint}" in result.stderr) == (3, True)
    assert cli("run", "-m", tiny(), "--rpc", "nonsense", "hi").returncode == 2


def test_a_server_that_dies_in_mid_reply_leaves_the_partial_reply(tiny):
    with server() as (endpoint, process), Engine(model=tiny(), threads=1, rpc=endpoint, ignore_eos=True) as engine:
        (worker,) = psutil.Process(process.pid).children()
        recording = Recording(request=Request([Message("user", "hi")], engine.settings))
        with pytest.raises(EngineError, match="RPC server"):
            record(engine, recording, lambda e: isinstance(e, Token) and len(recording.tokens) == 1 and worker.kill())
        assert recording.tokens
        with pytest.raises(EngineError, match="cannot reach"):  # and no verdict about the computation
            explain(engine, recording)
        assert len(engine.chat("hi", rpc=None, max_tokens=2).tokens) == 2


def test_devices_lists_local_and_lent_ones(endpoints):
    found = cli("devices", "--rpc", endpoints[0], "--json").json
    assert {"CPU", "RPC"} <= set(found["backends"])
    assert [(d["name"], d["description"]) for d in found["devices"] if d["backend"] != "CPU"][-1] == (
        "RPC0",
        endpoints[0],
    )
    assert all(device["total"] >= device["free"] > 0 for device in found["devices"])


def test_a_gpu_that_the_build_cannot_use_gets_the_command(tmp_path, monkeypatch):
    for name, (kind, vendor) in {"gpu": ("0x030000", "0x1002"), "network": ("0x020000", "0x8086")}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "class").write_text(kind)
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
    present = gpus.gpus_present(tmp_path)
    assert (present.get("AMD"), present.get("Intel")) == ("ROCm", None)
    monkeypatch.setattr(builds, "gpus_present", lambda: {"AMD": "ROCm"})
    (line,) = builds.advice(["CPU", "RPC"], ["cpu"])
    assert "cmake.define.GGML_RPC=ON --config-settings cmake.define.GGML_HIP=ON" in line
    assert line.endswith("llama-cpp-python==0.3.38")
    assert builds.advice(["CPU", "RPC", "ROCm"], ["cpu", "gpu"]) == []
    assert "no RPC backend" in builds.advice(["CPU", "ROCm"], ["cpu", "gpu"])[0]


def test_a_context_grows_on_its_devices_and_no_further_than_they_hold(tiny, endpoints, monkeypatch):
    settings = Settings(model=tiny(context=1 << 20), threads=1, rpc=endpoints[0], gpu_layers=3, max_tokens=2)
    with Engine(settings) as engine:
        before = engine.load()
        after = engine.chat("x" * 4200).loaded
    assert (after.context, after.offload.layers) == (8192, 3)
    assert after.memory[1].cache == 2 * before.memory[1].cache > 0

    refreshed = hardware.refreshed
    room = 32 << 20
    monkeypatch.setattr(hardware, "refreshed", lambda found: [replace(each, free=room) for each in refreshed(found)])
    with closing(Host(lambda *_, **__: None)) as host:
        slot = host.slot(settings)
        assert slot.make_room(slot.growth.limit) and not slot.make_room(slot.growth.limit + 1)
        assert room / 2 < slot.sequence.memory[1].total - before.memory[1].total < room
