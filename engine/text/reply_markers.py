"""The markers around a model's reasoning and answer, read off its chat template.

A past turn is rendered with reasoning and without (see `conventions.py`). In gpt-oss's template they come out as

    <|start|>assistant<|channel|>analysis<|message|>THOUGHT0<|end|><|start|>assistant<|channel|>final<|message|>ANSWER0
    <|start|>assistant<|channel|>final<|message|>ANSWER0

What these share with the prompt for a new reply is the header, `<|start|>assistant`, which the model does not write.
Between the header and the plain answer stands the lead. Between the header and the thought stands the start of
reasoning, and the bridge from the thought to the answer is its end, followed by the lead.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from tokenglass.engine.markers import MARKERS, Framing
from tokenglass.engine.text.conventions import (
    ANSWER,
    ANSWERED,
    ASKED,
    FOLLOWING,
    THOUGHT,
    Conventions,
    after_question,
)
from tokenglass.engine.text.prefix import common_start

# Apriel's and Granite 3's templates only ask for their markers, in the system prompt. Each key is a text in the source.
_REQUESTED_FRAMINGS = {
    "[BEGIN FINAL RESPONSE]": Framing(
        pairs=(("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),), tail="[END FINAL RESPONSE]"
    ),
    "<response></response>": Framing(leads=("<response>",), tail="</response>"),
}
# A tag at the end of a prompt with "think" in its name, such as <think:opensource>, but not one in bars: <|think|>.
_OPEN_THINK_TAG = re.compile(r"<(?P<name>(?!\|)[^<>/\s]*think[^<>/\s]*)>\s*\Z")


class _ReasonedTurn(NamedTuple):
    """What the template wrote around the thought of a past turn."""

    before_thought: str  # from the question on
    after_thought: str


@lru_cache(maxsize=4)
def derive_framing(template: Conventions, effort: str | None = None) -> Framing:
    """All the markers that a reply may hold under this template. The `effort` can choose which tag the prompt opens."""
    framings = [past_turn_framing(template)]
    framings += [framing for sign, framing in _REQUESTED_FRAMINGS.items() if sign in template.source]

    pairs: list[tuple[str, str]] = []
    leads: list[str] = []
    for framing in framings:
        pairs += framing.pairs
        leads += framing.leads
    tag = _tag_opened_by_prompt(template, effort)
    if tag:
        pairs.append((f"<{tag}>", f"</{tag}>"))
    tail = max(framing.tail for framing in framings)  # one that is not empty, if there is any
    return Framing(tuple(dict.fromkeys(pairs)), tuple(leads), tail)


def _tag_opened_by_prompt(template: Conventions, effort: str | None) -> str | None:
    """The name of the reasoning tag with which the prompt ends when reasoning is on."""
    variables = template.switch["on"]
    if effort:
        variables = variables | dict.fromkeys(template.effort_variables, effort)
    tag = _OPEN_THINK_TAG.search(template.probe([ASKED], variables) or "")
    return tag["name"] if tag else None


@lru_cache(maxsize=4)
def past_turn_framing(template: Conventions) -> Framing:
    """The markers that the template itself puts around the reasoning and the answer of a past turn."""
    prompt_on = after_question(template.probe([ASKED], template.switch["on"]))
    prompt_off = after_question(template.probe([ASKED], template.switch["off"]))
    history = template.probe([ASKED, ANSWERED, ASKED | {"content": FOLLOWING}], template.switch["off"])
    before_answer, answer, _ = after_question(history).partition(ANSWER)
    reasoned = _reasoned_turn(template)

    header = before_answer  # what the template writes before any reply
    for opening in (prompt_on, prompt_off, reasoned.before_thought):
        if opening:
            header = common_start(header, opening)
    lead = _trimmed(before_answer.removeprefix(header)) if answer else ""
    pairs = _reasoning_pairs(reasoned, header, lead)

    reasoning_ends = tuple(end for _, end in (*pairs, *MARKERS))
    if lead in reasoning_ends:  # a model may skip its reasoning with the closing marker alone
        return Framing(pairs, leads=(lead,))
    written_by_prompt = lead.endswith(reasoning_ends) or prompt_on.rstrip().endswith(lead)
    if not lead or written_by_prompt:
        return Framing(pairs)
    _, _, after_answer = after_question(template.answered({})).partition(ANSWER)
    return Framing(pairs, leads=(lead,), tail=after_answer.rstrip())


def _reasoned_turn(template: Conventions) -> _ReasonedTurn:
    """Render a past turn with reasoning. Both texts are empty if the template does not show the reasoning."""
    text = after_question(template.answered({template.reasoning_field or "": THOUGHT}))
    before, thought, after = text.partition(THOUGHT)
    return _ReasonedTurn(before, after) if thought else _ReasonedTurn("", "")


def _reasoning_pairs(turn: _ReasonedTurn, header: str, lead: str) -> tuple[tuple[str, str], ...]:
    """The start and end of the reasoning in this turn, or nothing if the turn does not show them."""
    bridge, answer, _ = turn.after_thought.partition(ANSWER)
    bridge = bridge.strip()
    before_lead = bridge.removesuffix(lead)

    has_end_and_lead = before_lead not in ("", bridge)
    if not has_end_and_lead:  # then the whole bridge may be the end of a well-known pair
        before_thought = turn.before_thought.rstrip()
        known = tuple((start, end) for start, end in MARKERS if before_thought.endswith(start) and bridge == end)
        if known:
            return known

    start = turn.before_thought[len(header) :].strip()
    if not start or not answer:
        return ()
    end = before_lead.strip() or bridge
    return ((start, end),)


def _trimmed(marker: str) -> str:
    """The marker without the whitespace that a model may vary. Whitespace that ends a word stays, as in `all\\n`."""
    ends_in_word = marker.rstrip()[-1:].isalnum()
    return marker.lstrip() if ends_in_word else marker.strip()
