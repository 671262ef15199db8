"""`tokenglass devices`."""

from typing import Annotated

import typer

from tokenglass.cli.options import Json
from tokenglass.cli.output import print_json, show
from tokenglass.configs import size
from tokenglass.diagnostics.render.charts import grid
from tokenglass.engine import Engine
from tokenglass.engine.system import builds
from tokenglass.engine.worker.handles import jobs


def command(
    rpc: Annotated[str | None, typer.Option(help="Also list these RPC servers' devices: host:port,...")] = None,
    as_json: Json = False,
) -> None:
    with Engine() as engine:
        machine = engine.call(jobs.devices, rpc)
    devices = machine["devices"]
    machine["advice"] = builds.advice(machine["backends"], [device["kind"] for device in devices])
    if as_json:
        print_json(machine)
        return
    rows = [
        (device["name"], device["kind"], size(device["free"]), size(device["total"]), device["description"])
        for device in devices
    ]
    show(grid(["device", "kind", "free", "total", ""], rows), "", f"Backends: {', '.join(machine['backends'])}")
    print(machine["build"])
    for paragraph in machine["advice"]:
        print(f"\n{paragraph}")
