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
        found = engine.call(jobs.devices, rpc)
    found["advice"] = builds.advice(found["backends"], [device["kind"] for device in found["devices"]])
    if as_json:
        return print_json(found)
    rows = [(d["name"], d["kind"], size(d["free"]), size(d["total"]), d["description"]) for d in found["devices"]]
    show(grid(["device", "kind", "free", "total", ""], rows), "", f"Backends: {', '.join(found['backends'])}")
    print(found["build"], *(f"\n{line}" for line in found["advice"]), sep="\n")
