"""`tokenglass why`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

import typer

from tokenglass.cli import exit_status
from tokenglass.cli.launch import Launch
from tokenglass.cli.options import Json, NoText, Original, TraceName
from tokenglass.cli.output import Status, chart_width, print_json, say, show
from tokenglass.configs import InputError, loader, one_line, visible
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.traces import bug_report, redacted
from tokenglass.diagnostics.why import Explanation, explain, judged
from tokenglass.diagnostics.why import report as why_report
from tokenglass.diagnostics.why.symptom import kinds_in
from tokenglass.engine import Settings, connect
from tokenglass.engine.remote.addresses import is_local
from tokenglass.engine.remote.launch import LaunchedServer

_LONGEST_CURL_LINE = 1200


def command(
    trace: TraceName = None,
    model: Annotated[
        str | None, typer.Option("-m", "--model", help="Where the model's file is now, or a server's.")
    ] = None,
    original: Original = None,
    reference: Annotated[
        str | None, typer.Option(help="The same model at higher precision, to see whether quantisation tipped a guess.")
    ] = None,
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
    path = traces.find(trace)
    recording = traces.load(path)
    server_flags = {"url": url, "api_key_env": api_key_env, "timeout": timeout}
    server_flags = {name: value for name, value in server_flags.items() if value}
    if (server_flags or launch) and not recording.remote:
        raise InputError("--url, --launch, --timeout and --api-key-env are for a reply that came from a server")
    if recording.remote and original:
        raise InputError("that reply came from an endpoint, so --original does not apply: use `doctor -m` on its file")
    if url and launch:
        raise InputError("give --url or --launch, not both")
    if report and as_json:
        raise InputError("give --report or --json, not both")
    recorded_url = recording.loaded.source if recording.loaded else ""
    if recording.remote and not (url or launch or is_local(recorded_url)):  # a trace may come from anyone
        raise InputError(
            f"that reply came from an endpoint; to send its request there again, add --url {one_line(recorded_url)}"
        )
    recent_fault = judged.recent_fault(path) if trace is None and not kinds_in(recording) else None
    heading = why_report.heading(judged.identify(recording), recent_fault, with_prompt=not (report or no_text))
    is_in_a_file = not (as_json or report or no_text or sys.stdout.isatty())
    if not is_in_a_file:
        say(heading)

    with ExitStack() as stack, Status() as status:
        settings = Settings()  # a local trace has its own settings, and a `url` in the user's file must not redirect it
        if recording.remote:
            settings = loader.load({"url": recorded_url} | server_flags)
        server = None
        if launch:
            server = stack.enter_context(LaunchedServer(launch, settings.timeout, status))
            settings = settings.changed(url=server.url)
        backend = stack.enter_context(connect(settings))
        explanation = explain(backend, recording, status, model, original, server, reference)

    if as_json and no_text:
        print_json(redacted.verdict(vars(explanation)))
    elif as_json:
        print_json({**asdict(explanation), "trace": str(path), "recent_fault": recent_fault})
    elif no_text:
        print(bug_report.without_text(recording), end="")
    elif report:
        print(bug_report.smallest(recording), end="")
    else:
        if is_in_a_file:  # which must say what it is about, and must stay empty if there is no verdict
            print(heading)
        show("", why_report.render(explanation, chart_width()))
        if recording.remote and explanation.verdict != "healthy":
            _print_curl_line(explanation)
    if explanation.verdict != "healthy":
        raise typer.Exit(exit_status.FAULT_FOUND)


def _print_curl_line(explanation: Explanation) -> None:
    """Print the command that reproduces the fault, unwrapped so that it can be pasted, or say where a long one is."""
    if len(explanation.reproduce) < _LONGEST_CURL_LINE:
        print(f"\n{visible(explanation.reproduce)}")
    elif "smallest_request" in explanation.evidence:
        print("\n`tokenglass why --report` has the curl line.")
    else:
        print("\n`tokenglass trace export` has the curl line.")
