"""`tokenglass diff`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli.options import LOCAL, REQUESTS, Flags, Json, side, with_settings
from tokenglass.cli.output import Status, chart_width, print_json, show
from tokenglass.configs import InputError, read_text
from tokenglass.configs.schema import named
from tokenglass.diagnostics.compare.divergence import REFERENCE, RESHAPING
from tokenglass.diagnostics.render import charts
from tokenglass.diagnostics.render.charts import grid
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Engine
from tokenglass.engine.request import PROMPT_LIMIT

_VARIED = [name for name in named(*LOCAL) if name not in REQUESTS]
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
    as_json: Json = False,
) -> None:
    """With one model and neither --a nor --b, A is the plain CPU reference and B is your settings."""
    settings = flags.load()
    side_a, side_b = _changes(a), _changes(b)
    if "url" in flags.given() | side_a | side_b or any("://" in name for name in models or ()):
        raise InputError("diff compares local models; for a server, use `doctor --url` with --reference")
    flags.uses(*_VARIED, but=["model"] * (len(models or ()) > 1))
    names = [*filter(None, [settings.model] if len(models or ()) < 2 else []), *(models or ())]
    if not 1 <= len(names) <= 2:
        raise InputError("give one model with -m, or two as arguments")
    first = settings.changed(side_a if a or b or len(names) > 1 else REFERENCE | {"ubatch": 32})
    second = settings.changed(model=names[-1]).changed(side_b)
    first = first.changed(model=names[0]).changed(side_a)
    text = read_text(file, PROMPT_LIMIT) if file else PROSE
    with Engine() as engine, Status() as status:
        job = "tokenglass.diagnostics.compare.diff:compare"
        result = engine.call(job, first, second, text, tokens, listener=status)
    differing = [name for name in (*_VARIED, *RESHAPING) if getattr(first, name) != getattr(second, name)]
    for letter, chosen in (("a", first), ("b", second)):
        result[letter] = {name: getattr(chosen, name) for name in differing}
    if as_json:
        return print_json(result)
    _show(result)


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
        show(f"They differ beyond noise, from token {result['first_token']}{layer}.")
    else:
        show(f"{'Their logits' if sampler else 'They'} agree within the noise.")
    if result["first_bad_offloaded_layer"] is not None:
        show(f"The difference appears once layer {result['first_bad_offloaded_layer']} is offloaded.")
    ends = "token 0", str(result["tokens"] - 2)
    show("", charts.columns("KL divergence by token", result["kl_by_token"], result["token_limit"], width, ends))
    if result["error_by_layer"]:
        show("", charts.by_layer(result["error_by_layer"], result["first_layer"], width))
