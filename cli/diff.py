"""`tokenglass diff`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli.options import LOCAL, REQUESTS, Flags, Json, with_settings
from tokenglass.cli.output import Status, chart_width, print_json, show
from tokenglass.cli.serving import Launches, launching
from tokenglass.configs import InputError, one_line, read_text
from tokenglass.configs.flags import side
from tokenglass.configs.schema import named
from tokenglass.diagnostics.compare.divergence import REFERENCE, RESHAPING
from tokenglass.diagnostics.compare.handles import diff
from tokenglass.diagnostics.render import charts
from tokenglass.diagnostics.render.charts import grid
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Engine, connect
from tokenglass.engine.request import PROMPT_LIMIT
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.worker.handles import contents

_VARIED = [name for name in named(*LOCAL) if name not in REQUESTS]
_MOST_ROWS = 20
_SIDE = "What side {} changes, as flags or as name=value: '-ctk q4_0 -fa on'."


def _changes(text: str) -> dict[str, Any]:
    changes = side(text)
    if others := [name for name in changes if name != "url" and name not in (*_VARIED, *RESHAPING)]:
        raise InputError(f"diff feeds both sides the same tokens, so {', '.join(others)} can make no difference")
    return changes


@with_settings(*LOCAL)
def command(
    flags: Flags,
    models: Annotated[list[str] | None, typer.Argument(help="Two models, A and B; or one, which is B to -m.")] = None,
    a: Annotated[str, typer.Option("--a", help=_SIDE.format("A"))] = "",
    b: Annotated[str, typer.Option("--b", help=_SIDE.format("B"))] = "",
    file: Annotated[Path | None, typer.Option("-f", "--file", help="The text. Default: built-in prose.")] = None,
    tokens: Annotated[int, typer.Option(min=2, help="Compare at most this many tokens.")] = 320,
    launch: Launches = None,
    as_json: Json = False,
) -> None:
    """With one model and neither --a nor --b, A is the plain CPU reference and B is your settings.

    A side may also be a server: a URL as an argument, or --launch. Two of them compare two builds.
    """
    settings = flags.load()
    side_a, side_b = _changes(a), _changes(b)
    if launch or any("://" in name for name in models or ()):
        return _servers(
            flags,
            models or [],
            launch or [],
            side_a | side_b,
            read_text(file, PROMPT_LIMIT) if file else PROSE,
            tokens,
            as_json,
        )
    if "url" in flags.given() | side_a | side_b:
        raise InputError("give a server to diff as an argument, as in `tokenglass diff URL URL`, or with --launch")
    flags.uses(*_VARIED, but=["model"] * (len(models or ()) > 1))
    names = [*filter(None, [settings.model] if len(models or ()) < 2 else []), *(models or ())]
    if not 1 <= len(names) <= 2:
        raise InputError("give one model with -m, or two as arguments")
    first = settings.changed(side_a if a or b or len(names) > 1 else REFERENCE | {"ubatch": 32})
    second = settings.changed(model=names[-1]).changed(side_b)
    first = first.changed(model=names[0]).changed(side_a)
    text = read_text(file, PROMPT_LIMIT) if file else PROSE
    with Engine() as engine, Status() as status:
        files = engine.call(contents.differences, first, second, listener=status)
        if files and not as_json:
            status.clear()
            _show_files(files)
        result = engine.call(diff.compare, first, second, text, tokens, listener=status) | {"files": files}
    differing = [name for name in (*_VARIED, *RESHAPING) if getattr(first, name) != getattr(second, name)]
    for letter, chosen in (("a", first), ("b", second)):
        result[letter] = {name: getattr(chosen, name) for name in differing}
    if as_json:
        return print_json(result)
    _show(result)


def _servers(
    flags: Flags, names: list[str], launch: list[str], changes: object, text: str, most: int, as_json: bool
) -> None:
    """One side runs at a time, so that both need not fit in memory."""
    from tokenglass.diagnostics.compare import servers
    from tokenglass.engine.remote.command_secrets import public

    settings = flags.load()
    names = [settings.model, *names] if settings.model and len(names + launch) == 1 else names
    if len(names + launch) != 2 or changes:
        raise InputError(
            "with a server, diff takes two sides and no --a or --b: URLs, --launch commands, or a local model"
        )
    local = any("://" not in name for name in names)
    flags.uses("Model", *_VARIED * local, url=True)
    texts, replies, sides = servers.prompts(text, most), [], dict[str, Any]()
    for letter, name in zip("ab", names + launch, strict=True):
        side = settings.changed(
            {"url": name} if "://" in name else {} if name in launch else {"model": name, "url": None}
        )
        side = side.changed(model=None) if local and side.model != name else side
        with launching(name if name in launch else None, side) as side, connect(side) as backend, Status() as status:
            replies.append([*servers.answers(backend, texts, f"Running {letter.upper()}", status)])
        loaded = replies[-1][0].loaded
        sides[letter] = {
            "source": public(name),
            "model": loaded and loaded.label,
            "build": loaded and (loaded.build or "").partition(",")[0],
        }
    result = servers.compare(*replies) | sides
    if as_json:
        return print_json(result)
    show(grid(["", "A", "B"], [(name, value, result["b"][name]) for name, value in (result["a"]).items()]), "")
    kl = ", ".join(f"{name} {value}" for name, value in result["kl"].items())
    show(f"KL divergence, at least, over {result['tokens']} tokens after {len(texts)} prompts: {kl}.")
    show(f"Same top token: {result['top_token_agreement']:.1%}.")
    for letter, count in result["ended_early"].items():
        show(*[f"{letter.upper()} ended {count} of its replies where the other went on."] * bool(count))
    if len({*result["prompt_tokens"].values()} - {None}) > 1:
        show("They count the longest prompt as {a} and {b} tokens.".format(**result["prompt_tokens"]))
    where = "" if result["first_token"] is None else f", from about token {result['first_token']}"
    show(
        f"They differ{where}" + (f": beyond {_limits(result)}." if result["beyond_limits"] else ".")
        if result["diverges"]
        else f"They agree: within {_limits(result)}."
    )
    show(
        "",
        charts.columns(
            "KL divergence by token", result["kl_by_token"], result["token_limit"], chart_width(), ("short", "long")
        ),
    )


def _show_files(files: dict[str, Any]) -> None:
    for kind, head in (("keys", "key"), ("tensors", "name")):
        rows = [[each[head], *_apart(each["a"], each["b"])] for each in files[kind]]
        show(
            grid([f"{kind} that differ: {len(rows)}", "A", "B"], rows[:_MOST_ROWS])
            if rows
            else f"No {kind[:-1]} differs" + " but in type" * bool(kind == "tensors" and files["types"]) + "."
        )
        if rows[_MOST_ROWS:]:
            show(f"--json has the other {len(rows) - _MOST_ROWS}.")
    types = ", ".join(f"{count} {change}" for change, count in files["types"].items())
    show(*[f"Tensors of another type, which are not compared: {types}."] * bool(types), "")


def _apart(a: object, b: object) -> list[str | None]:
    """Two values, from a little before where they part."""
    at = shared(str(a), str(b)) - 16 if max(len(str(a)), len(str(b))) > 48 else 0
    return [None if each is None else "…" * (at > 0) + one_line(str(each)[max(0, at) :], 48) for each in (a, b)]


def _limits(result: dict[str, Any]) -> str:
    return f"the limits of {result['mean_limit']} on the mean and {result['token_limit']} on a token"


def _show(result: dict[str, Any]) -> None:
    width = chart_width()
    rows = [(name, value, result["b"][name]) for name, value in result["a"].items()]
    show(grid(["", "A", "B"], [*rows, ("perplexity", *result["perplexity"].values())]), "")
    kl = ", ".join(f"{name} {'not finite' if value is None else value}" for name, value in result["kl"].items())
    show(f"KL divergence over {result['tokens']} tokens: {kl}. The noise floor is {result['noise_floor']}.")
    show(f"Same top token: {result['top_token_agreement']:.1%}.")
    if sampler := result["sampler"]:
        kept = "{a:g} tokens for A and {b:g} for B".format(**sampler["median_tokens_kept"])
        show(f"The samplers move {sampler['probability_moved']:.1%} of the probability, and keep {kept}.")
    if result["diverges"]:
        layer = "" if result["first_layer"] is None else f" and layer {result['first_layer']}"
        show(f"They differ from token {result['first_token']}{layer}: beyond {_limits(result)}.")
    else:
        show(f"{'Their logits' if sampler else 'They'} stay within {_limits(result)}.")
    show("The limits are the larger of a fixed floor and several times the noise between two runs of A.")
    if result["first_bad_offloaded_layer"] is not None:
        show(f"The difference appears once layer {result['first_bad_offloaded_layer']} is offloaded.")
    ends = "token 0", str(result["tokens"] - 2)
    show("", charts.columns("KL divergence by token", result["kl_by_token"], result["token_limit"], width, ends))
    if result["error_by_layer"]:
        show("", charts.by_layer(result["error_by_layer"], result["first_layer"], width))
