"""The markers of a model's reply, read off its template: a turn is rendered with reasoning and without."""

import re
from functools import lru_cache, reduce

from tokenglass.engine.markers import MARKERS, Framing, pieces
from tokenglass.engine.text.conventions import ANSWER, ANSWERED, ASKED, FOLLOWING, QUESTION, THOUGHT, Conventions
from tokenglass.engine.text.prefix import shared

# Templates that only ask for their markers, in the system prompt: Apriel's and Granite 3's. The key is in the source.
_ASKED_FOR = {
    "[BEGIN FINAL RESPONSE]": Framing(
        (("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),), (), "[END FINAL RESPONSE]"
    ),
    "<response></response>": Framing((), ("<response>",), "</response>"),
}
_OPEN_TAG = re.compile(r"<((?!\|)[^<>/\s]*think[^<>/\s]*)>\s*\Z")


def _after_question(text: str | None) -> str:
    return (text or "").partition(QUESTION)[2]


def common(first: str, second: str) -> str:
    ours = pieces(first)
    return "".join(ours[: shared(ours, pieces(second))])


def _marker(text: str) -> str:
    """Without the whitespace that a model may vary, but for what ends a word."""
    return text.lstrip() if text.rstrip()[-1:].isalnum() else text.strip()


@lru_cache(maxsize=4)
def written(template: Conventions) -> Framing:
    """The markers that the template itself puts in a past turn."""
    prompts = [_after_question(template.probe([ASKED], each)) for each in template.switch.values()]
    history = template.probe([ASKED, ANSWERED, {"role": "user", "content": FOLLOWING}], template.switch["off"])
    plain, answer, _ = _after_question(history).partition(ANSWER)
    before, thought, rest = _after_question(template.answered({template.field or "": THOUGHT})).partition(THOUGHT)
    header = reduce(common, filter(None, [*prompts, thought and before]), plain)  # what opens any reply
    lead = _marker(plain[len(header) :]) if answer else ""

    pairs, bridge = {}, rest.partition(ANSWER)[0].strip()
    if bridge in (lead, bridge.removesuffix(lead)):  # there is no lead to tell apart from the end of the reasoning
        pairs = {start: end for start, end in MARKERS if before.rstrip().endswith(start) and bridge == end}
    if not pairs and ANSWER in rest and (start := before[len(header) :].strip()):
        pairs = {start: bridge.removesuffix(lead).strip() or bridge}

    ends = {*pairs.values(), *(end for _, end in MARKERS)}
    if lead in ends:  # a model may skip its reasoning with the closing marker alone
        return Framing(tuple(pairs.items()), (lead,))
    if not lead or lead.endswith(tuple(ends)) or prompts[0].rstrip().endswith(lead):  # the prompt's own doing
        return Framing(tuple(pairs.items()))
    tail = _after_question(template.answered({})).partition(ANSWER)[2].rstrip()
    return Framing(tuple(pairs.items()), (lead,), tail)


@lru_cache(maxsize=4)
def derive(template: Conventions, effort: str | None = None) -> Framing:
    """All that a reply may hold. The `effort` can choose which tag the prompt opens."""
    efforts = dict.fromkeys(template.efforts if effort else (), effort)
    tag = _OPEN_TAG.search(template.probe([ASKED], template.switch["on"] | efforts) or "")
    found = [written(template), *(extra for sign, extra in _ASKED_FOR.items() if sign in template.source)]
    found += [Framing(((f"<{tag[1]}>", f"</{tag[1]}>"),))] if tag else []
    pairs = tuple(dict.fromkeys(pair for each in found for pair in each.pairs))
    return Framing(pairs, tuple(lead for each in found for lead in each.leads), max(each.tail for each in found))
