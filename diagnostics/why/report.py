"""An explanation, for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tokenglass.configs import one_line
from tokenglass.diagnostics.doctor.report import suggest_original
from tokenglass.diagnostics.render import charts
from tokenglass.diagnostics.why.explanation import Explanation
from tokenglass.diagnostics.why.guesses import report as guesses_report


def render(explanation: Explanation, width: int) -> RenderableType:
    colour = {"healthy": "green", "inconclusive": "yellow"}.get(explanation.verdict, "red")
    within = f", in the {explanation.culprit}" * (
        explanation.culprit not in (None, "model") and explanation.verdict != "sampling"
    )
    parts: list[RenderableType] = [Text(f"Verdict: {explanation.verdict.replace('_', ' ')}{within}", f"bold {colour}")]
    parts += [Text(one_line(explanation.summary)), Text(f"→ {one_line(explanation.advice)}", "italic")]
    parts.append(guesses_report.render(explanation.guesses, width))
    basis = f"Judged by {explanation.reference}, which cannot see {explanation.blind_to}."
    source = explanation.source if explanation.verdict != "runtime" else None
    parts.append(Text(one_line(f"{basis} {suggest_original(source)}") + "\n", "dim"))
    steps = Table.grid(padding=(0, 1))
    for number, step in enumerate(explanation.steps, 1):
        steps.add_row(Text(f"{number:>2}.", "dim"), Text(one_line(step)))
    parts.append(steps)
    if kl := explanation.kl_by_token:
        title, ends = "KL divergence from the reference, by token", ("token 0", str(len(kl) - 1))
        parts += [Text(), charts.columns(title, kl, explanation.kl_limit or 0, width, ends)]
    if explanation.error_by_layer:
        parts += [Text(), charts.by_layer(explanation.error_by_layer, explanation.first_layer, width)]
    return Group(*parts)
