"""`tokenglass tap`."""

import json
import sys
from queue import Empty, Queue
from typing import Annotated

import typer

from tokenglass.cli.options import Flags, Json, with_settings
from tokenglass.cli.output import first_interrupt, say
from tokenglass.configs import InputError, one_line
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.tap import Tap


@with_settings("url", "trace_limit_mb", "theme")
def command(
    flags: Flags,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Where the client is to connect; 0 takes a free port.")
    ] = 0,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any other than loopback has no guard.")
    ] = "127.0.0.1",
    allow_host: Annotated[list[str] | None, typer.Option(help="Another name that clients may use for the tap.")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A web page that may use the tap, as https://HOST[:PORT].")
    ] = None,
    headless: Annotated[bool, typer.Option("--headless", help="Print a line for each exchange.")] = False,
    as_json: Json = False,
) -> None:
    """Point the client at the tap instead of the server, and work as usual. Each exchange becomes a trace."""
    if not (settings := flags.load().changed(trace=True, model=None)).url:
        raise InputError("give the server's address, as in `tokenglass tap --url http://localhost:11434 --port 11435`")
    screen = not (headless or as_json) and sys.stdin.isatty() and sys.stdout.isatty()
    flags.uses("url", "trace_limit_mb", *["theme"] * screen, url=settings.url)
    finished: Queue[ExchangeSummary] = Queue()
    with Tap(settings, port, host, allow_host, finished.put, allow_origin) as tap:
        if screen:
            from tokenglass.tui.tap import watch

            return watch(tap, settings, finished)
        say(f"Listening on {tap.url} for {tap.proxy.root}. Ctrl+C ends it.")
        with first_interrupt(lambda: None) as signals:
            while not signals:
                _print(finished, as_json, 0.1)
    _print(finished, as_json, 0)
    raise typer.Exit(128 + signals[0])


def _print(finished: Queue[ExchangeSummary], as_json: bool, wait: float) -> None:
    while True:
        try:
            each = finished.get(timeout=wait)
        except Empty:
            return
        print(json.dumps(vars(each)) if as_json else one_line(_line(each)), flush=True)
        if wait:
            return


def _line(each: ExchangeSummary) -> str:
    usage = each.usage
    figures = [("first {:.0f} ms", each.ttft_ms), ("{:.1f} tok/s", each.tokens_per_second)]
    figures += [(f"{name} {{}}", usage.get(f"{name}_tokens")) for name in ("prompt", "cached", "completion")]
    shown = [form.format(value) for form, value in figures if value is not None]
    name = each.trace and each.trace.removesuffix(".jsonl")[-11:]
    said = [each.error or "", *(finding["message"] for finding in each.findings), *each.notices]
    return "  ".join(filter(None, [each.time[11:19], name, each.path, each.model, *shown, each.outcome, *said]))
