"""`tokenglass bench`."""

import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tokenglass.cli import exit_status
from tokenglass.cli.launch import Launches, launching
from tokenglass.cli.options import Flags, Json, with_settings
from tokenglass.cli.output import Status, chart_width, page_width, print_json, say, show
from tokenglass.configs import EngineError, InputError, loader, one_line, read_text
from tokenglass.diagnostics.bench import baseline as baselines
from tokenglass.diagnostics.bench import formats, plan
from tokenglass.diagnostics.bench import scenario as scenarios
from tokenglass.diagnostics.bench.plan import Test
from tokenglass.diagnostics.bench.row import Row
from tokenglass.diagnostics.bench.runner import Bench
from tokenglass.diagnostics.bench.table import RowData
from tokenglass.diagnostics.tokens.texts import PROSE

Format = StrEnum("Format", ["table", "json", "jsonl", "csv", "md", "junit"])


_SETTINGS = ("Model", "Runtime", "Offload", "Sampling", "Prompt", "watch")
# A synthetic test generates a fixed number of tokens, one at a time. A scenario's turns follow these settings.
_FIXED_IN_SYNTHETIC_TESTS = ("draft", "model_draft", "max_tokens", "stop", "ignore_eos", "stop_loops")
_REPETITIONS = 5
_REPETITIONS_UNDER_LOAD = 1


@with_settings(*_SETTINGS, skip=("model", "url", "max_tokens"))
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
    swept = dict(flags.values)
    if model:
        swept["model"] = ",".join(model)
    base = loader.load(flags.from_files)
    places = _places(url or [], launch or [], base.url)
    has_server = any(places.values())
    has_local = None in places.values()
    scenario_names = _scenario_names(scenario or [])
    under_load = bool(concurrency or request_rate or replay or num_prompts)

    if under_load:
        if has_local or scenario_names or warm or depth != "0":
            raise InputError("a load goes to servers only (--url or --launch), and takes no --scenario, --warm or -d")
        from tokenglass.diagnostics.bench.load import recorded_requests

        tests = plan.load_tests(
            prompt, generate, concurrency, request_rate, num_prompts, recorded_requests(replay) if replay else []
        )
    else:
        tests = plan.tests(prompt, generate, depth, [scenarios.load(name) for name in scenario_names])
    flags.note_unused(*_SETTINGS, but=_unused_settings(bool(scenario_names), has_server), server=has_server)

    earlier_rows = baselines.load(baseline) if baseline else []
    judge = _Judge(baseline, earlier_rows, _parse_margin(margin) if margin else None, require_expected)
    if (kl or kl_base) and not has_local:
        raise InputError("--kl and --kl-base need a local model; for an endpoint, use `doctor --url` with --reference")
    if (kl and kl_base) or ((file or chunks) and not kl_base):
        raise InputError("-f and --chunks go with --kl-base, which takes the place of --kl")
    if margin and not baseline:
        raise InputError("--margin goes with --baseline")
    if require_expected and not any(map(_expects_something, tests)):
        raise InputError("--require-expected needs a --scenario that expects something")
    kl_text = read_text(file) if file else PROSE
    repetitions = repetitions or (_REPETITIONS_UNDER_LOAD if under_load else _REPETITIONS)

    with Status() as status, ExitStack() as stack:
        plan.configurations_by_place(base, swept, places)  # bad values are refused before a server starts
        for server_command in launch or ():
            launched = stack.enter_context(launching(server_command, base))
            places[server_command] = launched.url  # its address takes the place of its command
        bench = Bench(
            plan.configurations_by_place(base, swept, places), tests, warm=warm, warm_up=warmup, listener=status
        )
        stack.callback(bench.close)
        judge.check_coverage(bench.rows)
        try:
            if kl_base:
                bench.add_kl_base(kl_base, kl_text, chunks)
            bench.run(repetitions)
            bench.remeasure_slow_rows(repetitions, judge.loss_of_speed)
            if kl:
                bench.add_cpu_kl()
        finally:  # what was measured is printed, also after an error or Ctrl+C
            status.clear()
            rows = [judge.data(row) for row in bench.rows if row.taken or row.error]
            if any(row.taken for row in bench.rows) or (rows and output == "junit"):
                _print(rows, "json" if as_json else output, require_expected)
    _conclude(bench, rows, judge)


@dataclass
class _Judge:
    """What the rows are held to: the baseline with its margin, if there is one, and the scenarios' expectations."""

    baseline: Path | None
    earlier_rows: list[baselines.BaselineRow]
    margin: float | None
    require_expected: bool

    def data(self, row: Row) -> RowData:
        """The row as it is printed, with its comparison to the baseline."""
        data = row.data()
        if self.baseline:
            earlier = baselines.match(data, self.earlier_rows)
            data["baseline"] = baselines.judge(data, earlier, self.margin) if earlier else None
        return data

    def loss_of_speed(self, row: Row) -> float | None:
        """The share of the baseline's speed that the row lost, if that is a regression."""
        comparison = self.data(row).get("baseline") or {}
        return comparison["loss"] if comparison.get("regression") == "slower" else None

    def check_coverage(self, rows: list[Row]) -> None:
        """Say how many rows the baseline lacks, and refuse one that lacks them all."""
        if not self.baseline:
            return
        unmatched = [row for row in rows if self.data(row)["baseline"] is None]
        if not unmatched:
            return
        if len(unmatched) == len(rows):
            raise InputError(f"{self.baseline} has no row with the same test and swept settings as this run")
        say(f"note: {len(unmatched)} of {len(rows)} rows are not in the baseline")

    def faults(self, row: RowData) -> list[str]:
        return list(baselines.faults(row, self.require_expected))


def _places(urls: list[str], launches: list[str], default_url: str | None) -> dict[str, str | None]:
    """Where the tests run: each name as it was typed, with its URL or command, or None for this machine."""
    names = urls + launches
    if not names:
        return {"": default_url}
    return {name: None if name == "local" else name for name in names}


def _scenario_names(given: list[str]) -> list[str]:
    names: list[str] = []
    for name in given:
        names += scenarios.bundled() if name == "all" else [name]
    return names


def _unused_settings(has_scenarios: bool, has_server: bool) -> list[str]:
    unused = ["resume_limit_mb"]
    if not has_scenarios:
        unused += _FIXED_IN_SYNTHETIC_TESTS
        if not has_server:  # a local model is fed token ids, with no template
            unused.append("Prompt")
    return unused


def _expects_something(test: Test) -> bool:
    return test.scenario is not None and any(turn.expects for turn in test.scenario.turn)


def _parse_margin(text: str) -> float:
    """Read 10%, 10 or 0.1 as a share."""
    with suppress(ValueError):
        number = float(text.removesuffix("%"))
        is_percentage = text.endswith("%") or number >= 1
        share = number / 100 if is_percentage else number
        if 0 <= share < 1:
            return share
    raise InputError(f"--margin takes a share under 100%, such as 10% or 0.1, not {text!r:.40}")


def _conclude(bench: Bench, rows: list[RowData], judge: _Judge) -> None:
    """Print the remarks on each row, and exit with the status that the rows call for."""
    for row in rows:
        for remark in _remarks(row, judge):
            say(one_line(f"{formats.name(row)}: {remark}"))
    failed = [row for row in bench.rows if row.error]
    if failed:
        raise bench.refusal or EngineError(f"{len(failed)} of {len(bench.rows)} rows failed: {failed[0].error}")
    faulty = [row for row in rows if judge.faults(row)]
    if faulty:
        outcome = f"regressed against {judge.baseline}" if judge.baseline else "failed"
        say(f"{len(faulty)} of {len(bench.rows)} rows {outcome}")
        raise typer.Exit(exit_status.FAULT_FOUND)


def _remarks(row: RowData, judge: _Judge) -> list[str]:
    """A row's margin, its faults, its missed expectations and its failed requests."""
    remarks = []
    comparison = row.get("baseline") or {}
    if comparison.get("margin") is not None:
        remarks.append(f"the margin is {comparison['margin']:.0%}: {comparison['margin_reason']}")
    remarks += judge.faults(row)
    remarks += formats.misses(row)
    remarks += [f"{count} failed: {cause}" for cause, count in row.get("failures", {}).items()]
    return remarks


def _print(rows: list[RowData], output: str, require_expected: bool) -> None:
    if output == "json":
        print_json(rows)
    elif output == "jsonl":
        print(*map(json.dumps, rows), sep="\n")
    elif output == "junit":
        print(formats.as_junit(rows, require_expected), end="")
    elif output == "table":
        show(*formats.terminal(rows, chart_width(), page_width()))
    elif output == "csv":
        print(formats.as_csv(rows), end="")
    else:
        print(formats.as_markdown(rows), end="")
