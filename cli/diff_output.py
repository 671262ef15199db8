"""What `tokenglass diff` prints without --json."""

from typing import Any

from tokenglass.cli.output import chart_width, show
from tokenglass.configs import one_line
from tokenglass.diagnostics.render import charts
from tokenglass.diagnostics.render.charts import grid
from tokenglass.engine.text.prefix import common_prefix_length

_MOST_ROWS = 20
_VALUE_WIDTH = 48
_SHOWN_BEFORE_DIFFERENCE = 16


def show_files(files: dict[str, Any]) -> None:
    """Show the metadata keys and the tensors in which two files differ."""
    no_tensor_differs = "No tensor differs but in type." if files["types"] else "No tensor differs."
    _show_differences("keys", files["keys"], name_field="key", if_none="No key differs.")
    _show_differences("tensors", files["tensors"], name_field="name", if_none=no_tensor_differs)
    if files["types"]:
        changes = ", ".join(f"{count} {change}" for change, count in files["types"].items())
        show(f"Tensors of another type, which are not compared: {changes}.")
    show("")


def _show_differences(title: str, differences: list[dict[str, Any]], name_field: str, if_none: str) -> None:
    if not differences:
        show(if_none)
        return
    rows = [[entry[name_field], *_excerpts(entry["a"], entry["b"])] for entry in differences[:_MOST_ROWS]]
    show(grid([f"{title} that differ: {len(differences)}", "A", "B"], rows))
    if len(differences) > _MOST_ROWS:
        show(f"--json has the other {len(differences) - _MOST_ROWS}.")


def _excerpts(a: object, b: object) -> list[str | None]:
    """Two values as table cells. Long ones start a little before their first difference."""
    start = 0
    if max(len(str(a)), len(str(b))) > _VALUE_WIDTH:
        start = max(0, common_prefix_length(str(a), str(b)) - _SHOWN_BEFORE_DIFFERENCE)
    ellipsis = "…" if start else ""
    return [None if value is None else ellipsis + one_line(str(value)[start:], _VALUE_WIDTH) for value in (a, b)]


def show_local(result: dict[str, Any]) -> None:
    """Show the comparison of two local configurations: the figures, the verdict and the charts."""
    rows = [*_side_by_side(result), ("perplexity", *result["perplexity"].values())]
    show(grid(["", "A", "B"], rows), "")
    kl = ", ".join(f"{name} {'not finite' if value is None else value}" for name, value in result["kl"].items())
    show(f"KL divergence over {result['tokens']} tokens: {kl}. The noise floor is {result['noise_floor']}.")
    show(f"Same top token: {result['top_token_agreement']:.1%}.")
    sampler = result["sampler"]
    if sampler:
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

    _show_kl_chart(result, axis_ends=("token 0", str(result["tokens"] - 2)))
    if result["error_by_layer"]:
        show("", charts.by_layer(result["error_by_layer"], result["first_layer"], chart_width()))


def show_servers(result: dict[str, Any], prompt_count: int) -> None:
    """Show a comparison in which at least one side is a server."""
    show(grid(["", "A", "B"], _side_by_side(result)), "")
    kl = ", ".join(f"{name} {value}" for name, value in result["kl"].items())
    show(f"KL divergence, at least, over {result['tokens']} tokens after {prompt_count} prompts: {kl}.")
    show(f"Same top token: {result['top_token_agreement']:.1%}.")
    for letter, count in result["ended_early"].items():
        if count:
            show(f"{letter.upper()} ended {count} of its replies where the other went on.")
    known_counts = set(result["prompt_tokens"].values()) - {None}
    if len(known_counts) > 1:
        show("They count the longest prompt as {a} and {b} tokens.".format(**result["prompt_tokens"]))

    if result["diverges"]:
        where = "" if result["first_token"] is None else f", from about token {result['first_token']}"
        how_far = f": beyond {_limits(result)}" if result["beyond_limits"] else ""
        show(f"They differ{where}{how_far}.")
    else:
        show(f"They agree: within {_limits(result)}.")
    _show_kl_chart(result, axis_ends=("short", "long"))


def _side_by_side(result: dict[str, Any]) -> list[tuple[Any, ...]]:
    return [(name, value, result["b"][name]) for name, value in result["a"].items()]


def _limits(result: dict[str, Any]) -> str:
    return f"the limits of {result['mean_limit']} on the mean and {result['token_limit']} on a token"


def _show_kl_chart(result: dict[str, Any], axis_ends: tuple[str, str]) -> None:
    title = "KL divergence by token"
    show("", charts.columns(title, result["kl_by_token"], result["token_limit"], chart_width(), axis_ends))
