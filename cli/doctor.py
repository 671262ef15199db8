"""`tokenglass doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from tokenglass.cli.options import Flags, Json, Original, with_settings
from tokenglass.cli.output import Status, print_json, say, show
from tokenglass.cli.serving import Launch, launching
from tokenglass.configs import EngineError, InputError, write_text
from tokenglass.diagnostics.doctor import report as reports
from tokenglass.diagnostics.doctor.result import selected
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import connect
from tokenglass.engine.worker.handles import jobs

_TEMPLATE = ("template", "thinking", "reasoning_effort", "chat_template_kwargs")


@with_settings("Model", "Runtime", "Offload", "Sampling", "Prompt")
def command(
    flags: Flags,
    only: Annotated[list[str] | None, typer.Option(help="Groups or check ids to run, comma-separated.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Shorter probes, for big models.")] = False,
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer.json that the model must agree with.")] = None,
    reference: Annotated[str | None, typer.Option(help="With --url: a local model to score the replies.")] = None,
    original: Original = None,
    launch: Launch = None,
    report: Annotated[Path | None, typer.Option(help="Also write a Markdown report to this file.")] = None,
    as_json: Json = False,
) -> None:
    """Exits with 1 if a check fails, and otherwise with 3 if one could not finish."""
    if served := (settings := flags.load()).url or launch:
        flags.uses("Model", *["threads"] * bool(reference), url=served)
    else:
        flags.uses("Model", "Runtime", "Offload", "raw", *_TEMPLATE, but=("draft", "reuse_context", "resume_limit_mb"))
    if (reference and not served) or (tokenizer and served):
        raise InputError("--reference goes with --url, and --tokenizer with a local model")
    names, results = [name.strip() for each in only or () for name in each.split(",")], []
    if launch:  # a wrong name must not wait for a build
        from tokenglass.diagnostics.doctor.endpoint.checks import CHECKS

        selected(list(CHECKS), names)
    with launching(launch, settings) as settings, connect(settings) as backend, Status() as status:
        given = {"tokenizer": tokenizer, "reference": reference, "original": original}
        for result in examine(backend, settings, names, quick, status, **given, ids=None):
            results.append(result)
            if not as_json:
                status.clear()
                show(reports.table([result]))
        source = None if original or settings.url else backend.call(jobs.source, settings)
    if as_json:
        print_json({"model": settings.model, "checks": results, "source": source})
    else:
        say("\n".join([reports.tally(results), *reports.bases(results), *filter(None, [reports.offer(source)])]))
    if report:
        write_text(report, reports.markdown(results, settings))
    if any(result.status == "fail" for result in results):
        raise typer.Exit(1)
    if broken := [result for result in results if result.broken]:
        raise EngineError(f"{broken[0].id} could not finish: {broken[0].evidence['error']}")
