"""Naming the flag: a launched llama-server is started again with one flag changed at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects.subject import Cure
from tokenglass.diagnostics.why.trials import Outcome
from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.remote.launch import LaunchedServer

# Each flag by its spellings.
_GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_DEVICE = ("--device", "-dev")
_FLASH_ATTENTION = ("-fa", "--flash-attn")
_KEY_TYPE = ("-ctk", "--cache-type-k")
_VALUE_TYPE = ("-ctv", "--cache-type-v")
_MICRO_BATCH = ("-ub", "--ubatch-size")

_RESULTS = {Outcome.CLEAN: "right", Outcome.REPRODUCED: "still wrong", Outcome.INCONCLUSIVE: "nothing was learnt"}


class _Restart(NamedTuple):
    cure: Cure
    commands: list[str]  # to try until one comes up


def find_cures(server: LaunchedServer, trial: Callable[[], Outcome], log: Log) -> list[Cure]:
    """The flags that avoid the fault. `trial` sends the request to the server that is running."""
    log.doing("Restarting the server")
    server.start()
    if trial() is not Outcome.REPRODUCED:
        log.step("After a restart with the same flags, the fault does not come: earlier requests play a part.")
        return []
    cures: dict[str | None, Cure] = {}
    for cure, commands in _restarts(server):
        has_milder_cure = cure.setting in cures or (cure.setting == "device" and "gpu_layers" in cures)
        if has_milder_cure:
            continue
        log.doing(f"Restarting the server with {cure.flag}")
        if not any(_comes_up(server, command) for command in commands):
            log.step(f"Restarted with {cure.flag}: it does not start.")
            continue
        outcome = trial()
        log.step(f"Restarted with {cure.flag}: {_RESULTS[outcome]}.")
        if outcome is Outcome.CLEAN:
            cures[cure.setting] = cure
    server.start()
    return list(cures.values())


def _restarts(server: LaunchedServer) -> Iterator[_Restart]:
    for setting, flags in (("cache_type_k", _KEY_TYPE), ("cache_type_v", _VALUE_TYPE)):
        if server.given(*flags) not in (None, "f16"):
            yield _Restart(Cure(setting, f"{flags[0]} f16"), [server.changed({flags: "f16"})])
    if server.given(*_FLASH_ATTENTION) not in ("off", "0"):
        yield _without_flash_attention(server)
    if server.given(*_GPU_LAYERS) != "0" and server.given(*_DEVICE) != "none":
        yield _Restart(Cure("gpu_layers", "-ngl 0"), [server.changed({_GPU_LAYERS: "0"})])
        yield _Restart(Cure("device", "--device none"), [server.changed({_GPU_LAYERS: "0", _DEVICE: "none"})])
    for size in ("32", "1"):
        if server.given(*_MICRO_BATCH) != size:
            yield _Restart(Cure("ubatch", f"-ub {size}"), [server.changed({_MICRO_BATCH: size})])


def _without_flash_attention(server: LaunchedServer) -> _Restart:
    """Quantised values need it, so they go too. In older builds -fa takes no value, and is off unless given."""
    flag = "-fa off"
    also: dict[tuple[str, ...], str] = {}
    if server.given(*_VALUE_TYPE) not in (None, "f16"):
        flag += " -ctv f16"
        also = {_VALUE_TYPE: "f16"}
    commands = [server.changed({_FLASH_ATTENTION: "off", **also})]
    if server.given(*_FLASH_ATTENTION) == "":
        commands.append(server.changed({_FLASH_ATTENTION: None, **also}))
    return _Restart(Cure("flash_attn", flag), commands)


def _comes_up(server: LaunchedServer, command: str) -> bool:
    try:
        server.start(command)
    except NeverCameUp:
        return False
    return True
