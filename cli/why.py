"""`tokenglass why`."""

from typing import Annotated

import typer

from tokenglass.cli.options import Json, Original, TraceName
from tokenglass.cli.output import Status, chart_width, print_json, show
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.why import explain
from tokenglass.diagnostics.why import report as why_report
from tokenglass.engine import Engine


def command(
    trace: TraceName = None,
    model: Annotated[str | None, typer.Option("-m", "--model", help="Where the model is now, if it has moved.")] = None,
    original: Original = None,
    as_json: Json = False,
) -> None:
    """Exits with 1 unless the verdict is healthy."""
    path = traces.find(trace)
    with Engine() as engine, Status() as status:
        explanation = explain(engine, traces.load(path), status, model, original)
    if as_json:
        print_json({**vars(explanation), "trace": str(path)})
    else:
        show(why_report.render(explanation, chart_width()))
    if explanation.verdict != "healthy":
        raise typer.Exit(1)
