"""`tokenglass rpc-serve`."""

import ipaddress
import socket
from typing import Annotated

import typer

from tokenglass.cli.output import Status, say
from tokenglass.engine import Engine, EngineError, InputError
from tokenglass.engine.worker.handles import jobs


def command(
    host: Annotated[str, typer.Option("-H", "--host", help="The IPv4 address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("-p", "--port", min=1, max=65535, help="The port to listen on.")] = 50052,
    device: Annotated[str | None, typer.Option("-dev", "--device", help="Default: the GPUs, else the CPU.")] = None,
    threads: Annotated[int | None, typer.Option("-t", "--threads", min=1, max=512, help="CPU threads.")] = None,
) -> None:
    """It serves one client at a time, until Ctrl+C. The other machine passes --rpc HOST:PORT."""
    try:
        with socket.create_server((host, port)) as probe:  # llama.cpp gives no reason when it cannot listen
            address = probe.getsockname()[0]
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}") from None
    if not ipaddress.ip_address(address).is_loopback:
        say(
            f"warning: the RPC protocol has no authentication or encryption. Anyone who can reach {address}:{port} "
            "can use this machine's memory and may be able to run code on it. Prefer loopback and an SSH tunnel."
        )
    with Engine() as engine, Status() as status:
        engine.call(jobs.lend, f"{address}:{port}", device, threads, listener=status)
    raise EngineError(f"llama.cpp stopped serving on {address}:{port}")
