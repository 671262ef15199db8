"""`tokenglass why`."""

from contextlib import ExitStack
from typing import Annotated

import typer

from tokenglass.cli.options import Json, NoText, Original, TraceName
from tokenglass.cli.output import Status, chart_width, print_json, say, show
from tokenglass.cli.serving import Launch
from tokenglass.configs import InputError, loader, one_line, visible
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.traces import bug_report, redacted
from tokenglass.diagnostics.why import explain
from tokenglass.diagnostics.why import report as why_report
from tokenglass.engine import Engine, connect
from tokenglass.engine.remote.launch import Launched
from tokenglass.engine.remote.served import is_local


def command(
    trace: TraceName = None,
    model: Annotated[
        str | None, typer.Option("-m", "--model", help="Where the model's file is now, or a server's.")
    ] = None,
    original: Original = None,
    url: Annotated[str | None, typer.Option(help="The server to ask again, unless it is on this machine.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable that holds its key.")] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds that the server may be silent, or take to start.")
    ] = None,
    launch: Launch = None,
    report: Annotated[
        bool, typer.Option("--report", help="Print a Markdown bug report. A server's has only the smallest request.")
    ] = False,
    no_text: NoText = False,
    as_json: Json = False,
) -> None:
    """Exits with 1 unless the verdict is healthy. The verdict is kept in the trace."""
    recording = traces.load(path := traces.find(trace))
    given = {
        name: value for name, value in {"url": url, "api_key_env": api_key_env, "timeout": timeout}.items() if value
    }
    if (given or launch) and not recording.remote:
        raise InputError("--url, --launch, --timeout and --api-key-env are for a reply that came from a server")
    if recording.remote and original:
        raise InputError("that reply came from an endpoint, so --original does not apply: use `doctor -m` on its file")
    if (url and launch) or (report and as_json):
        raise InputError(f"give {'--url or --launch' if url and launch else '--report or --json'}, not both")
    recorded = recording.loaded.source if recording.loaded else ""
    if recording.remote and not (url or launch or is_local(recorded)):  # a trace may come from anyone
        raise InputError(
            f"that reply came from an endpoint; to send its request there again, add --url {one_line(recorded)}"
        )
    if trace is None:  # the newest trace is not the newest reply's, if that one could not be written
        say(f"Explaining the newest trace, {path.stem}.")
    with ExitStack() as stack, Status() as status:
        settings = loader.load({"url": recorded} | given) if recording.remote else None
        server = stack.enter_context(Launched(launch, settings.timeout, status)) if launch and settings else None
        backend = connect(settings.changed(url=server.url) if server else settings) if settings else Engine()
        explanation = explain(stack.enter_context(backend), recording, status, model, original, server)
    if as_json:
        print_json(redacted.verdict(vars(explanation)) if no_text else {**vars(explanation), "trace": str(path)})
    elif no_text:
        print(bug_report.without_text(recording), end="")
    elif report:
        print(bug_report.smallest(recording), end="")
    else:
        show(why_report.render(explanation, chart_width()))
        if recording.remote and explanation.verdict != "healthy":  # unwrapped, so that it can be pasted
            line = explanation.reproduce
            holder = "why --report" if "smallest_request" in explanation.evidence else "trace export"
            print("\n" + (visible(line) if len(line) < 1200 else f"`tokenglass {holder}` has the curl line."))
    if explanation.verdict != "healthy":
        raise typer.Exit(1)
