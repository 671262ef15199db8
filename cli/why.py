"""`tokenglass why`."""

import re
from typing import Annotated

import typer

from tokenglass.cli.options import Json, Original, TraceName
from tokenglass.cli.output import Status, chart_width, print_json, show
from tokenglass.configs import InputError, loader, one_line
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.diagnostics.why import report as why_report
from tokenglass.engine import Backend, Engine, connect


def _server(recording: Recording, url: str | None, key: str | None) -> Backend:
    """A trace may come from anyone, so it chooses neither a foreign address nor the key."""
    recorded = recording.loaded.source if recording.loaded else ""
    if not url and not re.match(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?/", recorded):
        raise InputError(
            f"that reply came from an endpoint; to send its request there again, add --url {one_line(recorded)}"
        )
    return connect(loader.load({"url": url or recorded} | ({"api_key_env": key} if key else {})))


def command(
    trace: TraceName = None,
    model: Annotated[str | None, typer.Option("-m", "--model", help="Where the model is now, if it has moved.")] = None,
    original: Original = None,
    url: Annotated[str | None, typer.Option(help="The server to ask again, unless it is on this machine.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable that holds its key.")] = None,
    as_json: Json = False,
) -> None:
    """Exits with 1 unless the verdict is healthy."""
    recording = traces.load(path := traces.find(trace))
    if (url or api_key_env) and not recording.remote:
        raise InputError("--url and --api-key-env are for a reply that came from a server")
    if recording.remote and (model or original):
        raise InputError("that reply came from an endpoint, so -m and --original do not apply: use `doctor --url`")
    with _server(recording, url, api_key_env) if recording.remote else Engine() as engine, Status() as status:
        explanation = explain(engine, recording, status, model, original)
    if as_json:
        print_json({**vars(explanation), "trace": str(path)})
    else:
        show(why_report.render(explanation, chart_width()))
    if explanation.verdict != "healthy":
        raise typer.Exit(1)
