"""What a detector reports, and the one table of the kinds of finding."""

from dataclasses import dataclass
from typing import Literal

# The stage that a kind of fault points at.
Stage = Literal[
    "prompt",  # the model was not given what was sent
    "computation",  # the logits are wrong: a working model does not write this
    "model",  # a working model can write this, if it is weak or is prompted or sampled badly
    "decoding",  # the tokens were right, and became the wrong text
    "structure",  # a call, reasoning or JSON is out of place, which shows only in the whole reply
    "exchange",  # the server's response is not what its API or the request demands, whatever the model wrote
]


@dataclass(frozen=True, kw_only=True)
class Kind:
    """What the rest of Tokenglass must know about a kind of finding. No field has a default, so none is forgotten."""

    stage: Stage
    explains_lost_characters: bool  # so `doctor --url` leaves it to its own check, and reports no dropped characters
    spoils_benchmark: bool  # a configuration that gives it is marked as garbage
    excused_past_eos: bool  # a benchmark overlooks it in a reply that is forced past the end token
    breaks_short_reply: bool  # the doctor takes a reply that has it for a failure to generate
    covers_control_tokens: bool  # those in it or just before it are no finding of their own


# A benchmark row also counts `crosstalk`. That is no kind: it shows only between replies, and no Finding has it.
KINDS = {
    "repetition": Kind(
        stage="model",
        explains_lost_characters=False,
        spoils_benchmark=True,
        excused_past_eos=True,
        breaks_short_reply=True,
        covers_control_tokens=False,
    ),
    "marker_leak": Kind(
        stage="decoding",
        explains_lost_characters=True,
        spoils_benchmark=True,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "replacement_char": Kind(
        stage="decoding",
        explains_lost_characters=True,
        spoils_benchmark=True,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "mojibake": Kind(
        stage="decoding",
        explains_lost_characters=True,
        spoils_benchmark=True,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "special_token_leak": Kind(
        stage="model",
        explains_lost_characters=True,
        spoils_benchmark=True,
        excused_past_eos=True,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "missing_spaces": Kind(
        stage="decoding",
        explains_lost_characters=False,
        spoils_benchmark=True,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "gibberish": Kind(
        stage="computation",
        explains_lost_characters=False,
        spoils_benchmark=True,
        excused_past_eos=False,
        breaks_short_reply=True,
        covers_control_tokens=False,
    ),
    "non_finite": Kind(
        stage="computation",
        explains_lost_characters=False,
        spoils_benchmark=True,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "stale_input": Kind(
        stage="computation",
        explains_lost_characters=False,
        spoils_benchmark=True,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "tool_call_leak": Kind(
        stage="structure",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=True,
        breaks_short_reply=False,
        covers_control_tokens=True,
    ),
    "bad_tool_call": Kind(
        stage="structure",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=True,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "reasoning_leak": Kind(
        stage="structure",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=True,
        breaks_short_reply=False,
        covers_control_tokens=True,
    ),
    "schema_violation": Kind(
        stage="structure",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=True,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "empty_reply": Kind(
        stage="structure",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=True,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "truncated_prompt": Kind(
        stage="prompt",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "call_loop": Kind(
        stage="structure",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=True,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "protocol_violation": Kind(
        stage="exchange",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "ignored_setting": Kind(
        stage="exchange",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
    "bad_vector": Kind(
        stage="exchange",
        explains_lost_characters=False,
        spoils_benchmark=False,
        excused_past_eos=False,
        breaks_short_reply=False,
        covers_control_tokens=False,
    ),
}


def kinds_at(*stages: Stage) -> frozenset[str]:
    """The names of the kinds that point at any of these stages."""
    return frozenset(name for name, kind in KINDS.items() if kind.stage in stages)


STRUCTURAL = kinds_at("structure")
OF_THE_EXCHANGE = kinds_at("exchange")


@dataclass
class Finding:
    """A fault at characters `start` to `end` of a reply: what was seen, its likely cause and the next step."""

    kind: str  # a key of KINDS
    start: int
    end: int
    message: str
    cause: str
    advice: str
    field: str | None = None  # for a fault of the exchange: the field that it lies in, or a vector's flaw

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is not a kind of finding: declare it in KINDS")
