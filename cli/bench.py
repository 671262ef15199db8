"""`tokenglass bench`."""

import json
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli.options import Flags, Json, with_settings
from tokenglass.cli.output import Status, chart_width, print_json, say, show
from tokenglass.configs import EngineError, InputError, loader
from tokenglass.diagnostics.bench import baseline as baselines
from tokenglass.diagnostics.bench import formats, plan
from tokenglass.diagnostics.bench import scenario as scenarios
from tokenglass.diagnostics.bench.row import Row
from tokenglass.diagnostics.bench.runner import Bench

Format = StrEnum("Format", ["table", "json", "jsonl", "csv", "md"])


@with_settings("Model", "Runtime", "Offload", "Sampling", "Prompt", "watch", skip=("model", "max_tokens"))
def command(
    flags: Flags,
    model: Annotated[list[str] | None, typer.Option("-m", "--model", help="Models; repeat it or use commas.")] = None,
    prompt: Annotated[str | None, typer.Option("-p", "--n-prompt", help="Prompt lengths. Default: 512.")] = None,
    generate: Annotated[str | None, typer.Option("-n", "--n-gen", help="Reply lengths. Default: 128.")] = None,
    depth: Annotated[str, typer.Option("-d", "--n-depth", help="Tokens already in the cache.")] = "0",
    repetitions: Annotated[int, typer.Option("-r", "--repetitions", min=1, max=10000, help="Samples per row.")] = 5,
    scenario: Annotated[list[str] | None, typer.Option(help="A TOML file, a bundled name, or all. Repeatable.")] = None,
    output: Annotated[Format, typer.Option("-o", "--output", help="The format.")] = Format.table,
    baseline: Annotated[Path | None, typer.Option(help="Earlier JSON results; exit with 1 on a regression.")] = None,
    kl: Annotated[bool, typer.Option("--kl", help="Add each row's KL divergence from the CPU reference.")] = False,
    warm: Annotated[bool, typer.Option("--warm", help="Let each sample reuse the cached prompt.")] = False,
    warmup: Annotated[bool, typer.Option(help="Run each test once before timing it.")] = True,
    as_json: Json = False,
) -> None:
    """A comma list in any setting is a sweep, such as -ngl 0,16,99 -t 1,2 -ctk f16,q8_0."""
    values = flags.values | ({"model": ",".join(model)} if model else {})
    configurations = plan.configurations(loader.load(flags.from_files), values)
    names = [each for name in scenario or () for each in (scenarios.bundled() if name == "all" else [name])]
    tests = plan.tests(prompt, generate, depth, [scenarios.load(name) for name in names])
    url = configurations[0].settings().url
    forced = () if names else ("draft", "max_tokens", "stop", "ignore_eos", "stop_loops", *["Prompt"] * (not url))
    flags.uses("Model", "Runtime", "Offload", "Sampling", "Prompt", "watch", but=forced, url=url)
    earlier = baselines.load(baseline) if baseline else []
    if kl and url:
        raise InputError("--kl needs a local model; for an endpoint, use `doctor --url` with --reference")

    def judged(row: Row) -> dict[str, Any]:
        data = row.data()
        found = baselines.match(data, earlier)
        return data | {"baseline": found and baselines.judge(data, found)} if baseline else data

    def verdict(row: Row) -> dict[str, Any]:
        return judged(row).get("baseline") or {}

    def loss(row: Row) -> float | None:
        found = verdict(row)
        return found["change"] if found.get("regression") == "slower" else None

    with Status() as status, closing(Bench(configurations, tests, warm=warm, warm_up=warmup, listener=status)) as bench:
        if baseline and (unmatched := sum(judged(row)["baseline"] is None for row in bench.rows)):
            if unmatched == len(bench.rows):
                raise InputError(f"{baseline} has no row with the same test and swept settings as this run")
            say(f"note: {unmatched} of {len(bench.rows)} rows are not in the baseline")
        try:
            bench.run(repetitions)
            bench.look_again(repetitions, loss)
            if kl:
                bench.add_divergence()
        finally:
            status.clear()
            if any(row.taken for row in bench.rows):
                _print([judged(row) for row in bench.rows if row.taken or row.error], "json" if as_json else output)
    if failed := [row for row in bench.rows if row.error]:
        raise bench.refusal or EngineError(f"{len(failed)} of {len(bench.rows)} rows failed: {failed[0].error}")
    if count := sum(bool(verdict(row).get("regression")) for row in bench.rows):
        say(f"{count} of {len(bench.rows)} rows regressed against {baseline}")
        raise typer.Exit(1)


def _print(rows: list[dict[str, Any]], output: str) -> None:
    if output == "json":
        print_json(rows)
    elif output == "jsonl":
        print(*map(json.dumps, rows), sep="\n")
    elif output == "table":
        show(*formats.terminal(rows, chart_width()))
    else:
        print((formats.as_csv if output == "csv" else formats.as_markdown)(rows), end="")
