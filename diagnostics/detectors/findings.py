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
]


@dataclass(frozen=True, kw_only=True)
class Kind:
    """What the rest of Tokenglass must know about a kind of finding. No field has a default, so none is forgotten."""

    stage: Stage
    file_checks: tuple[str, ...]  # the doctor's checks of the model file that `why` runs first
    may_come_from_unseen_tools: bool  # so `why` checks that the template shows the model the request's tools
    explains_lost_characters: bool  # so `doctor --url` leaves it to its own check, and reports no dropped characters
    spoils_benchmark: bool  # a configuration that gives it is marked as garbage
    normal_past_eos: bool  # healthy text has it when generation is forced past the end token


KINDS = {
    "repetition": Kind(
        stage="model",
        file_checks=(),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=True,
        normal_past_eos=True,
    ),
    "marker_leak": Kind(
        stage="decoding",
        file_checks=("detokenizer",),
        may_come_from_unseen_tools=True,
        explains_lost_characters=True,
        spoils_benchmark=True,
        normal_past_eos=False,
    ),
    "replacement_char": Kind(
        stage="decoding",
        file_checks=("detokenizer",),
        may_come_from_unseen_tools=True,
        explains_lost_characters=True,
        spoils_benchmark=True,
        normal_past_eos=False,
    ),
    "mojibake": Kind(
        stage="decoding",
        file_checks=("detokenizer",),
        may_come_from_unseen_tools=True,
        explains_lost_characters=True,
        spoils_benchmark=True,
        normal_past_eos=False,
    ),
    "special_token_leak": Kind(
        stage="model",
        file_checks=("tokenizer.specials",),
        may_come_from_unseen_tools=True,
        explains_lost_characters=True,
        spoils_benchmark=True,
        normal_past_eos=True,
    ),
    "missing_spaces": Kind(
        stage="decoding",
        file_checks=("detokenizer",),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=True,
        normal_past_eos=False,
    ),
    "gibberish": Kind(
        stage="computation",
        file_checks=("weights",),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=True,
        normal_past_eos=False,
    ),
    "non_finite": Kind(
        stage="computation",
        file_checks=("weights",),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=True,
        normal_past_eos=False,
    ),
    "stale_input": Kind(
        stage="computation",
        file_checks=(),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=True,
        normal_past_eos=False,
    ),
    "tool_call_leak": Kind(
        stage="structure",
        file_checks=(),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=False,
        normal_past_eos=True,
    ),
    "bad_tool_call": Kind(
        stage="structure",
        file_checks=(),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=False,
        normal_past_eos=True,
    ),
    "reasoning_leak": Kind(
        stage="structure",
        file_checks=(),
        may_come_from_unseen_tools=False,
        explains_lost_characters=False,
        spoils_benchmark=False,
        normal_past_eos=True,
    ),
    "schema_violation": Kind(
        stage="structure",
        file_checks=(),
        may_come_from_unseen_tools=False,
        explains_lost_characters=False,
        spoils_benchmark=False,
        normal_past_eos=True,
    ),
    "empty_reply": Kind(
        stage="structure",
        file_checks=(),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=False,
        normal_past_eos=True,
    ),
    "truncated_prompt": Kind(
        stage="prompt",
        file_checks=(),
        may_come_from_unseen_tools=True,
        explains_lost_characters=False,
        spoils_benchmark=False,
        normal_past_eos=False,
    ),
}


def kinds_at(*stages: Stage) -> frozenset[str]:
    """The names of the kinds that point at any of these stages."""
    return frozenset(name for name, kind in KINDS.items() if kind.stage in stages)


STRUCTURAL = kinds_at("structure")


@dataclass
class Finding:
    """A fault at characters `start` to `end` of a reply: what was seen, its likely cause and the next step."""

    kind: str  # a key of KINDS
    start: int
    end: int
    message: str
    cause: str
    advice: str

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is not a kind of finding: declare it in KINDS")
