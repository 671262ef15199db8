"""`tokenglass tap`."""

import json
import sys
from contextlib import suppress
from queue import Empty, Queue
from typing import Annotated

import typer

from tokenglass.cli import exit_status
from tokenglass.cli.options import Flags, Json, with_settings
from tokenglass.cli.output import first_interrupt, say
from tokenglass.configs import InputError, one_line
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.tap import Tap

_POLL_SECONDS = 0.1  # between looks for Ctrl+C
_TIME_OF_DAY = slice(11, 19)  # of an ISO date and time
_TRACE_NAME_CHARACTERS = 11  # from the end of its name

Port = Annotated[int, typer.Option(min=0, max=65535, help="Where the client is to connect; 0 takes a free port.")]
Host = Annotated[str, typer.Option(help="The address to listen on. Any other than loopback has no guard.")]
AllowedHosts = Annotated[list[str] | None, typer.Option(help="Another name that clients may use for the tap.")]
AllowedOrigins = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="A web page that may use the tap, as https://HOST[:PORT].")
]
Headless = Annotated[bool, typer.Option("--headless", help="Print a line for each exchange.")]


@with_settings("url", "trace_limit_mb", "theme")
def command(
    flags: Flags,
    port: Port = 0,
    host: Host = "127.0.0.1",
    allow_host: AllowedHosts = None,
    allow_origin: AllowedOrigins = None,
    headless: Headless = False,
    as_json: Json = False,
) -> None:
    """Point the client at the tap instead of the server, and work as usual. Each exchange becomes a trace."""
    settings = flags.load().changed(trace=True, model=None)
    if not settings.url:
        raise InputError("give the server's address, as in `tokenglass tap --url http://localhost:11434 --port 11435`")
    shows_screen = not (headless or as_json) and all(file.isatty() for file in (sys.stdin, sys.stdout, sys.stderr))
    used = ["url", "trace_limit_mb"]
    if shows_screen:
        used.append("theme")
    flags.note_unused(*used, server=bool(settings.url))

    finished: Queue[ExchangeSummary] = Queue()
    with Tap(settings, port, host, names=allow_host, listener=finished.put, origins=allow_origin) as tap:
        if shows_screen:
            from tokenglass.tui.tap import watch

            watch(tap, settings, finished)
            return
        say(f"Listening on {tap.url} for {tap.proxy.root}. Ctrl+C ends it.")
        signal_number = _print_until_interrupted(finished, as_json=as_json)
    while not finished.empty():  # those that were recorded while the tap closed
        _print(finished.get(), as_json=as_json)
    raise typer.Exit(exit_status.after_signal(signal_number))


def _print_until_interrupted(finished: Queue[ExchangeSummary], *, as_json: bool) -> int:
    """Print each exchange as it finishes. Returns the number of the signal that ended that."""
    with first_interrupt(lambda: None) as signals:
        while not signals:
            with suppress(Empty):
                summary = finished.get(timeout=_POLL_SECONDS)
                _print(summary, as_json=as_json)
    return signals[0]


def _print(summary: ExchangeSummary, *, as_json: bool) -> None:
    line = json.dumps(summary.as_json()) if as_json else one_line(_line(summary))
    print(line, flush=True)


def _line(summary: ExchangeSummary) -> str:
    """The line that `--headless` prints for an exchange."""
    trace_name = (summary.trace or "").removesuffix(".jsonl")[-_TRACE_NAME_CHARACTERS:]
    columns = [
        summary.time[_TIME_OF_DAY],
        trace_name,
        summary.path,
        summary.model,
        *_figures(summary),
        summary.outcome,
        " ".join(f"→ {name}" for name in summary.calls),
        summary.error,
        *(finding["message"] for finding in summary.findings),
        *summary.notices,
    ]
    return "  ".join(column for column in columns if column)


def _figures(summary: ExchangeSummary) -> list[str]:
    """Those of its speeds and counts of tokens that are known."""
    figures = []
    if summary.ttft_ms is not None:
        figures.append(f"first {summary.ttft_ms:.0f} ms")
    if summary.tokens_per_second is not None:
        figures.append(f"{summary.tokens_per_second:.1f} tok/s")
    for name in ("prompt", "cached", "completion"):
        count = summary.usage.get(f"{name}_tokens")
        if count is not None:
            figures.append(f"{name} {count}")
    if summary.context_share is not None:
        figures.append(f"context {summary.context_share:.0%}")
    if summary.total_ms is not None:
        figures.append(f"total {summary.total_ms / 1000:.1f} s")
    return figures
