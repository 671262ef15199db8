"""Guesses, for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tokenglass.configs import one_line
from tokenglass.diagnostics.why.guesses.guess import Guess, ReferenceResult, Rival

_WIDEST_GUESS = 0.3  # as a share of the width
_SMALLEST_WITHOUT_DECIMAL = 0.01
_SMALLEST_SHOWN = 0.001


def render(guesses: list[Guess], width: int) -> RenderableType:
    """A row for each guess, with its rivals and what else is known of it. It is empty if there is none."""
    if not guesses:
        return Group()
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=max(1, int(width * _WIDEST_GUESS)), overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for guess in guesses:
        rivals = ", ".join(map(_rival, guess.rivals))
        details = Text(one_line(f"or {rivals}"))
        for remark in _remarks(guess):
            details.append(f"\n{one_line(remark)}", "dim")
        table.add_row(
            Text.assemble((one_line(guess.text), "yellow underline")), _percentage(guess.probability), details
        )
    parts: list[RenderableType] = [Text("The model was not sure of these, so check them:", "bold"), table]
    if any(guess.rescored for guess in guesses):
        parts.append(Text("The reply came without probabilities, so these are from its file, run here.", "dim"))
    return Group(*parts)


def _percentage(probability: float) -> str:
    if probability < _SMALLEST_SHOWN:
        return f"<{_SMALLEST_SHOWN:.1%}"
    return f"{probability:.1%}" if probability < _SMALLEST_WITHOUT_DECIMAL else f"{probability:.0%}"


def _rival(rival: Rival) -> str:
    text = rival.text if rival.whole else f"{rival.text}…"
    return f"{text} {_percentage(rival.probability)}"


def _remarks(guess: Guess) -> list[str]:
    remarks = []
    if guess.repeated_at is not None:
        remarks.append("Guessed in the reasoning, and repeated in the answer.")
    if not guess.first_choice:
        remarks.append("Not the model's first choice: the sampler picked it.")
    if guess.draws:
        remarks.append(
            f"New draws that agree: {guess.agreeing_draws} of {len(guess.draws)} ({'; '.join(guess.draws)})."
        )
    if guess.reference:
        remarks.append(_reference_remark(guess.reference))
    return remarks


def _reference_remark(result: ReferenceResult) -> str:
    if result.probability is None:
        return f"Not compared with {result.name}: {result.note}."
    figures = f"{result.name} gives it {_percentage(result.probability)}"
    if result.prefers:
        figures += f" and prefers {_rival(result.prefers)}"
    match result.outcome:
        case "tipped":
            return f"Quantisation tipped it: {figures}."
        case "same":
            return f"Not quantisation: {figures}, and would choose it too."
        case "sampled":
            return f"For comparison, {figures}."
        case _:
            return f"Not shown to be quantisation: {figures}."
