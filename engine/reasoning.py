"""Telling a model's reasoning from its answer."""

from typing import NamedTuple

MARKERS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)


class Parts(NamedTuple):
    reasoning: str
    answer: str
    open: bool = False  # the reasoning has not ended yet


def opener(prompt: str) -> str:
    """The marker that a prompt leaves open at its end, if any."""
    return next((start for start, _ in MARKERS if prompt.rstrip().endswith(start)), "")


def split(text: str, opened: bool = False) -> Parts:
    """Reasoning counts only at the start of a reply. `opened` says that the template already began it."""
    body = text.lstrip()
    for start, end in MARKERS:
        if body.startswith(start) or (opened and end in body):
            reasoning, closed, answer = body.removeprefix(start).partition(end)
            return Parts(reasoning.strip(), answer.lstrip(), not closed)
    return Parts(body, "", True) if opened else Parts("", text)
