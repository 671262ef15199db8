"""`tokenglass bench`."""

import json
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli.options import Flags, Json, with_settings
from tokenglass.cli.output import Status, chart_width, print_json, say, show
from tokenglass.cli.serving import Launches, launching
from tokenglass.configs import EngineError, InputError, loader, one_line, read_text
from tokenglass.diagnostics.bench import baseline as baselines
from tokenglass.diagnostics.bench import formats, plan
from tokenglass.diagnostics.bench import scenario as scenarios
from tokenglass.diagnostics.bench.row import Row
from tokenglass.diagnostics.bench.runner import Bench
from tokenglass.diagnostics.tokens.texts import PROSE

Format = StrEnum("Format", ["table", "json", "jsonl", "csv", "md", "junit"])


@with_settings("Model", "Runtime", "Offload", "Sampling", "Prompt", "watch", skip=("model", "url", "max_tokens"))
def command(
    flags: Flags,
    model: Annotated[list[str] | None, typer.Option("-m", "--model", help="Models; repeat it or use commas.")] = None,
    url: Annotated[
        list[str] | None, typer.Option(help="A server, as URL or URL#MODEL. Repeatable; `local` adds -m here.")
    ] = None,
    launch: Launches = None,
    prompt: Annotated[str | None, typer.Option("-p", "--n-prompt", help="Prompt lengths. Default: 512.")] = None,
    generate: Annotated[str | None, typer.Option("-n", "--n-gen", help="Reply lengths. Default: 128.")] = None,
    depth: Annotated[str, typer.Option("-d", "--n-depth", help="Tokens already in the cache.")] = "0",
    repetitions: Annotated[
        int | None,
        typer.Option("-r", "--repetitions", min=1, max=10000, help="Samples per row. Default: 5, or 1 under load."),
    ] = None,
    scenario: Annotated[list[str] | None, typer.Option(help="A TOML file, a bundled name, or all. Repeatable.")] = None,
    output: Annotated[Format, typer.Option("-o", "--output", help="The format.")] = Format.table,
    baseline: Annotated[Path | None, typer.Option(help="Earlier JSON results; exit with 1 on a regression.")] = None,
    kl: Annotated[bool, typer.Option("--kl", help="Add each row's KL divergence from the CPU reference.")] = False,
    kl_base: Annotated[
        str | None, typer.Option(metavar="REF", help="A GGUF or checkpoint to compare each model with.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("-f", "--file", help="The text for --kl-base. Default: built-in prose.")
    ] = None,
    chunks: Annotated[int | None, typer.Option(min=1, help="The most windows of that text to score.")] = None,
    margin: Annotated[
        str | None, typer.Option(help="The loss of speed that a baseline allows, as 10%, 10 or 0.1.")
    ] = None,
    require_expected: Annotated[
        bool, typer.Option("--require-expected", help="Exit with 1 if any expectation is missed.")
    ] = False,
    concurrency: Annotated[
        str | None,
        typer.Option(
            "--concurrency", "--max-concurrency", help="Load a server with this many requests at once, such as 1,4,16."
        ),
    ] = None,
    request_rate: Annotated[str | None, typer.Option(help="Load it with this many requests a second.")] = None,
    num_prompts: Annotated[int | None, typer.Option(min=1, max=100000, help="Requests in each run under load.")] = None,
    replay: Annotated[
        list[str] | None,
        typer.Option(metavar="TRACE", help="Use tapped requests as the load; `all` is every one. Repeatable."),
    ] = None,
    warm: Annotated[bool, typer.Option("--warm", help="Let each sample reuse the cached prompt.")] = False,
    warmup: Annotated[bool, typer.Option(help="Run each test once before timing it.")] = True,
    as_json: Json = False,
) -> None:
    """A comma list in any setting is a sweep, such as -ngl 0,16,99 -t 1,2 -ctk f16,q8_0."""
    values, base = flags.values | ({"model": ",".join(model)} if model else {}), loader.load(flags.from_files)
    places = {each: None if each == "local" else each for each in (*(url or ()), *(launch or ()))} or {"": base.url}
    served, local = any(places.values()), None in places.values()
    names = [each for name in scenario or () for each in (scenarios.bundled() if name == "all" else [name])]
    loading = bool(concurrency or request_rate or replay or num_prompts)
    if loading and (local or names or warm or depth != "0"):
        raise InputError("a load goes to servers only (--url or --launch), and takes no --scenario, --warm or -d")
    if loading:
        from tokenglass.diagnostics.bench.load import tapped

        tests = plan.loads(prompt, generate, concurrency, request_rate, num_prompts, tapped(replay) if replay else [])
    else:
        tests = plan.tests(prompt, generate, depth, [scenarios.load(name) for name in names])
    forced = (
        ()
        if names
        else ("draft", "model_draft", "max_tokens", "stop", "ignore_eos", "stop_loops", *["Prompt"] * (not served))
    )
    flags.uses(
        "Model", "Runtime", "Offload", "Sampling", "Prompt", "watch", but=(*forced, "resume_limit_mb"), url=served
    )
    earlier, allowed = baselines.load(baseline) if baseline else [], _share(margin) if margin else None
    if (kl or kl_base) and not local:
        raise InputError("--kl and --kl-base need a local model; for an endpoint, use `doctor --url` with --reference")
    if (kl and kl_base) or ((file or chunks) and not kl_base):
        raise InputError("-f and --chunks go with --kl-base, which takes the place of --kl")
    if margin and not baseline:
        raise InputError("--margin goes with --baseline")
    if require_expected and not any(turn.expects for test in tests if test.scenario for turn in test.scenario.turn):
        raise InputError("--require-expected needs a --scenario that expects something")
    text, repetitions = read_text(file) if file else PROSE, repetitions or (1 if loading else 5)

    def judged(row: Row) -> dict[str, Any]:
        data = row.data()
        found = baselines.match(data, earlier)
        return data | {"baseline": found and baselines.judge(data, found, allowed)} if baseline else data

    def loss(row: Row) -> float | None:
        found = judged(row).get("baseline") or {}
        return found["loss"] if found.get("regression") == "slower" else None

    with Status() as status, ExitStack() as stack:
        plan.placed(base, values, places)  # bad values are refused before a server starts
        places |= {each: stack.enter_context(launching(each, base)).url for each in launch or ()}
        bench = Bench(plan.placed(base, values, places), tests, warm=warm, warm_up=warmup, listener=status)
        stack.callback(bench.close)
        if baseline and (unmatched := sum(judged(row)["baseline"] is None for row in bench.rows)):
            if unmatched == len(bench.rows):
                raise InputError(f"{baseline} has no row with the same test and swept settings as this run")
            say(f"note: {unmatched} of {len(bench.rows)} rows are not in the baseline")
        try:
            if kl_base:
                bench.add_fidelity(kl_base, text, chunks)
            bench.run(repetitions)
            bench.look_again(repetitions, loss)
            if kl:
                bench.add_divergence()
        finally:
            status.clear()
            rows = [judged(row) for row in bench.rows if row.taken or row.error]
            if any(row.taken for row in bench.rows) or (rows and output == "junit"):
                _print(rows, "json" if as_json else output, require_expected)
    for row in rows:
        found = row.get("baseline") or {}
        margins = (
            [f"the margin is {found['margin']:.0%}: {found['margin_reason']}"]
            if found.get("margin") is not None
            else []
        )
        failures = [f"{count} failed: {cause}" for cause, count in row.get("failures", {}).items()]
        for line in (*margins, *baselines.faults(row, require_expected), *formats.misses(row), *failures):
            say(one_line(f"{formats.name(row)}: {line}"))
    if failed := [row for row in bench.rows if row.error]:
        raise bench.refusal or EngineError(f"{len(failed)} of {len(bench.rows)} rows failed: {failed[0].error}")
    if count := sum(bool(baselines.faults(row, require_expected)) for row in rows):
        say(f"{count} of {len(bench.rows)} rows " + (f"regressed against {baseline}" if baseline else "failed"))
        raise typer.Exit(1)


def _share(text: str) -> float:
    with suppress(ValueError):
        number = float(text.removesuffix("%"))
        if 0 <= (share := number / 100 if text.endswith("%") or number >= 1 else number) < 1:
            return share
    raise InputError(f"--margin takes a share under 100%, such as 10% or 0.1, not {text!r:.40}")


def _print(rows: list[dict[str, Any]], output: str, require_expected: bool) -> None:
    if output == "json":
        print_json(rows)
    elif output == "jsonl":
        print(*map(json.dumps, rows), sep="\n")
    elif output == "junit":
        print(formats.as_junit(rows, require_expected), end="")
    elif output == "table":
        show(*formats.terminal(rows, chart_width()))
    else:
        print((formats.as_csv if output == "csv" else formats.as_markdown)(rows), end="")
