"""Naming the setting: a launched llama-server is started again with one flag changed at a time."""

from collections.abc import Callable, Iterator

from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.remote.launch import LaunchedServer

_LAYERS, _FLASH = ("-ngl", "--gpu-layers", "--n-gpu-layers"), ("-fa", "--flash-attn")
_KEYS, _VALUES, _UBATCH = ("-ctk", "--cache-type-k"), ("-ctv", "--cache-type-v"), ("-ub", "--ubatch-size")


def _trials(server: LaunchedServer) -> Iterator[tuple[str, str, list[str]]]:
    """Each setting with its flag, and the commands to try until one comes up: in older builds, -fa takes no value."""
    quantised = server.given(*_VALUES) not in (None, "f16")
    for name, flags in (("cache_type_k", _KEYS), ("cache_type_v", _VALUES)):
        if server.given(*flags) not in (None, "f16"):
            yield name, f"{flags[0]} f16", [server.changed({flags: "f16"})]
    if server.given(*_FLASH) not in ("off", "0"):
        also: dict[tuple[str, ...], str] = {_VALUES: "f16"} if quantised else {}
        older = [server.changed({_FLASH: None, **also})] * (server.given(*_FLASH) == "")
        yield "flash_attn", "-fa off" + " -ctv f16" * quantised, [server.changed({_FLASH: "off", **also}), *older]
    if server.given(*_LAYERS) != "0" and server.given("-dev", "--device") != "none":
        yield "gpu_layers", "-ngl 0", [server.changed({_LAYERS: "0"})]
        yield "device", "--device none", [server.changed({_LAYERS: "0", ("--device", "-dev"): "none"})]
    for size in ("32", "1"):
        if server.given(*_UBATCH) != size:
            yield "ubatch", f"-ub {size}", [server.changed({_UBATCH: size})]


def _comes_up(server: LaunchedServer, command: str | None) -> bool:
    try:
        server.start(command)
    except NeverCameUp:
        return False
    return True


def cures(server: LaunchedServer, fails: Callable[[str], bool], note: Callable[[str], object]) -> dict[str, str]:
    """The flag that avoids the fault, by setting. `fails` sends the request to the server that is running."""
    found: dict[str, str] = {}
    server.start()
    if not fails("after a restart"):
        note("After a restart with the same flags, the fault is gone: earlier requests play a part.")
        return found
    for name, flag, commands in _trials(server):
        if name not in found and not (name == "device" and "gpu_layers" in found):
            up = any(_comes_up(server, command) for command in commands)
            found |= {name: flag} if up and not fails(f"with {flag}") else {}
            note(
                f"Restarted with {flag}: {'right' if name in found else 'still wrong' if up else 'it does not start'}."
            )
    _comes_up(server, None)
    return found
