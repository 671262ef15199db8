"""The one table of the doctor's checks: what each needs, rests on, costs and can explain.

The functions that do the work are in `local/`, `original/`, `chat/` and `endpoint/`, under the same ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Literal

from tokenglass.configs import InputError
from tokenglass.diagnostics.compare.reference import (
    ORIGINAL,
    ORIGINAL_FILES,
    OWN_ANSWERS,
    OWN_FILE,
    OWN_REPLIES,
    SAME_BUILD,
    SAME_FILE,
    SPECIFICATION,
    Basis,
)
from tokenglass.diagnostics.detectors.findings import kinds_at

Target = Literal["local", "server"]
UserText = Literal["ids", "messages", "template variables"]

# In `explains`: every reply is computed from something wrong, even one that has no finding. For a check of the
# `vision` group, that is every reply to an image.
WRONG_ANSWER = "wrong_answer"


class Need(Enum):
    """What must hold before a check can run. A need that means nothing for a target is met there."""

    ORIGINAL = auto()  # the user named the original checkpoint
    WHOLE_FILE = auto()  # file.structure
    LOADED_MODEL = auto()  # file.loads
    GENERATION = auto()  # the model is no encoder
    USER_SETTINGS = auto()  # backend.loads
    GREEDY_REPLIES = auto()  # the server takes a temperature
    IMAGES = auto()  # vision.projector


@dataclass(frozen=True)
class Check:
    """All that is known of a check without running it. One id has a row for each target on which it differs."""

    id: str  # group.name
    targets: tuple[Target, ...]
    reference: Basis  # what its verdict rests on
    needs: tuple[Need, ...] = ()  # in the order in which they are tested
    cost: int = 0  # its rough share of the time, from SmolLM3-3B; 0 if that is next to nothing
    explains: frozenset[str] = frozenset()  # the kinds of finding that its failure can cause, and WRONG_ANSWER
    of_file: bool = False  # it judges the model's file or projector, and not the settings that they run with
    may_quote: tuple[UserText, ...] = ()  # its result is not remembered when the user has given any of these

    @property
    def group(self) -> str:
        return group_of(self.id)


def group_of(check_id: str) -> str:
    group, _, _ = check_id.partition(".")
    return group


# What a failure can cause. A grammar holds whatever the model computes, so no fault of the model breaks a schema.
_EVERY_REPLY = frozenset({WRONG_ANSWER})
_BAD_TEXT = kinds_at("decoding")
_BAD_CALLS = frozenset({"tool_call_leak", "bad_tool_call", "empty_reply"})
_RUNS_ON = frozenset({"special_token_leak", "repetition"})
_DERAILED = _BAD_CALLS | _RUNS_ON | {"gibberish", "reasoning_leak"}  # what a model writes after a malformed prompt
_BAD_LOGITS = _DERAILED | {"replacement_char"}  # any token may be drawn, even a lone byte
_BAD_NUMBERS = _BAD_LOGITS | {"non_finite"}
_BAD_STATE = _BAD_NUMBERS | {"stale_input"}

_READS = (Need.WHOLE_FILE,)
_LOADS = (*_READS, Need.LOADED_MODEL)
_GENERATES = (*_LOADS, Need.GENERATION)
_RUNS_AS_SET = (*_GENERATES, Need.USER_SETTINGS)
_SEES = (*_RUNS_AS_SET, Need.IMAGES)
_READS_ORIGINAL = (Need.ORIGINAL, *_READS)
_LOADS_ORIGINAL = (Need.ORIGINAL, *_LOADS)
_GREEDY = (Need.GREEDY_REPLIES,)

# Kinds of row, each with its usual values.
_file = partial(Check, targets=("local",), reference=OWN_FILE, needs=_LOADS, of_file=True)
_template = partial(_file, needs=_GENERATES, may_quote=("template variables",))
_original = partial(_file, reference=ORIGINAL_FILES, needs=_LOADS_ORIGINAL)
_runtime = partial(Check, targets=("local",), reference=SAME_BUILD, needs=_RUNS_AS_SET)
_server = partial(Check, targets=("server",), reference=OWN_REPLIES)
_protocol = partial(_server, reference=SPECIFICATION, explains=frozenset({"protocol_violation"}))
_chat = partial(Check, targets=("local", "server"), reference=OWN_ANSWERS, needs=_RUNS_AS_SET)

# In the order in which they run.
CHECKS: Sequence[Check] = (
    # A model's file
    _file("file.structure", needs=(), explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("file.metadata", needs=_READS, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("file.loads", needs=_READS, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("weights.finite", needs=_READS, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("weights.checksum", needs=_READS, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("weights.stretches", needs=_READS, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("tokenizer.round_trip", explains=_BAD_TEXT),
    _file("tokenizer.agreement"),
    _file("detokenizer.stream", cost=1, explains=_BAD_TEXT),
    _file("detokenizer.vocabulary", cost=1, explains=_BAD_TEXT | {"empty_reply"}),
    _file("tokenizer.pre", explains=_EVERY_REPLY),  # it makes a model a little worse, and derails none
    _file("tokenizer.specials", explains=_DERAILED | _EVERY_REPLY),
    _template("template.renders"),
    _template("template.system"),
    _template("template.generation_prompt", explains=_DERAILED | _EVERY_REPLY),
    _template("template.bos", explains=_DERAILED | _EVERY_REPLY),
    _template("template.markers", explains=_DERAILED | _EVERY_REPLY),
    _template("template.terminator", explains=_RUNS_ON),
    _file("quality.finite", needs=_GENERATES, cost=8, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("quality.prose", needs=_GENERATES, explains=_BAD_LOGITS | _EVERY_REPLY),
    _file("quality.copy_short", needs=_GENERATES, cost=4, explains=_BAD_LOGITS | _EVERY_REPLY),
    _file("quality.copy_long", needs=_GENERATES, cost=22, explains=_BAD_LOGITS | _EVERY_REPLY),
    # The file against its original
    _original("original.config", needs=_READS_ORIGINAL, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _original("original.tokenizer", may_quote=("messages",), explains=_DERAILED | _BAD_TEXT),
    _original("original.template", may_quote=("messages", "template variables"), explains=_DERAILED),
    _original("original.special_tokens", explains=_DERAILED | _EVERY_REPLY),
    _original("original.tensors", needs=_READS_ORIGINAL, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _original("original.layers", reference=ORIGINAL, may_quote=("ids",), cost=72, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _original("original.logits", reference=ORIGINAL, may_quote=("ids",), explains=_BAD_NUMBERS | _EVERY_REPLY),
    # This build, with the user's settings
    _runtime("length.boundaries", cost=40, explains=_BAD_NUMBERS),
    _runtime("length.chunked", cost=3, explains=_BAD_NUMBERS),
    _runtime("length.long", cost=48, explains=_BAD_NUMBERS),
    _runtime("state.reset", cost=8, explains=_BAD_STATE),
    _runtime("state.rewind", cost=8, explains=_BAD_STATE),
    _runtime("state.edit", cost=8, explains=_BAD_STATE),
    _runtime("state.cancel", cost=8, explains=_BAD_STATE),
    _runtime("state.recall", cost=8, explains=_BAD_STATE),
    _runtime("backend.loads", needs=_GENERATES, cost=6),
    _runtime("backend.offload", cost=6, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _runtime("backend.flash_attention", cost=6, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _runtime("backend.cache", cost=6, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _runtime("sampler.seed", cost=4),
    _runtime("sampler.settings", cost=4, explains=frozenset({"repetition", "gibberish"})),
    _runtime("embedding.finite", needs=_LOADS, cost=3, explains=frozenset({"non_finite"})),
    _runtime("embedding.batched", needs=_LOADS, cost=3),
    _runtime("embedding.distinct", needs=_LOADS, cost=3),
    _runtime("embedding.tail", needs=_LOADS, cost=3),
    _runtime("embedding.lengths", needs=_LOADS, cost=3),
    # A local model's images
    _file("vision.projector", needs=_RUNS_AS_SET, explains=_BAD_LOGITS | _EVERY_REPLY),
    _file("vision.finite", needs=_SEES, explains=_BAD_NUMBERS | _EVERY_REPLY),
    _file("vision.embeddings", needs=_SEES, explains=_EVERY_REPLY),
    _runtime("vision.state", needs=_SEES, explains=_BAD_STATE),
    _file(
        "vision.answers", needs=_SEES, reference=OWN_ANSWERS, may_quote=("template variables",), explains=_EVERY_REPLY
    ),
    _file(
        "vision.colours", needs=_SEES, reference=OWN_ANSWERS, may_quote=("template variables",), explains=_EVERY_REPLY
    ),
    _runtime("vision.cache", needs=_SEES, reference=OWN_ANSWERS),
    # A server. State comes first, because a server with stale input is right only once.
    _server("state.repeat", needs=_GREEDY, cost=8, explains=_BAD_STATE),
    _server("state.isolation", needs=_GREEDY, cost=8, explains=_BAD_STATE),
    _server("quality.short_replies", explains=frozenset({"empty_reply"})),
    _server("detokenizer.split_characters", cost=1, explains=frozenset({"replacement_char"})),
    _server("detokenizer.dropped_characters", cost=1, explains=frozenset({"missing_spaces"})),
    _server("detokenizer.markers", cost=1, explains=frozenset({"marker_leak", "missing_spaces"})),
    _server("detokenizer.mojibake", cost=1, explains=frozenset({"mojibake"})),
    _server("detokenizer.stream", needs=_GREEDY, cost=1, explains=_BAD_TEXT),
    _server("template.special_tokens", explains=_RUNS_ON),
    _server("sampler.greedy", needs=_GREEDY, cost=4),
    _server("sampler.seed", needs=_GREEDY, cost=4),
    _server("sampler.max_tokens", needs=_GREEDY, cost=4, explains=frozenset({"ignored_setting"})),
    _server("sampler.stop", needs=_GREEDY, cost=4, explains=frozenset({"ignored_setting"})),
    _server("sampler.penalties", needs=_GREEDY, cost=4, explains=frozenset({"repetition"})),
    # Tools and reasoning
    _chat("tools.offered", cost=4, explains=_BAD_CALLS),
    _chat("tools.history", cost=4, explains=_BAD_CALLS | {"repetition", "call_loop"}),
    _chat("tools.encoding", cost=4, explains=_BAD_CALLS),
    _chat("tools.call", cost=4, explains=_BAD_CALLS),
    _chat("tools.stream", targets=("server",), cost=4, explains=_BAD_CALLS),
    _chat("tools.required", cost=4, explains=_BAD_CALLS),
    _chat("tools.schema", cost=4, explains=frozenset({"schema_violation", "empty_reply"})),
    _chat("reasoning.apart", cost=6, explains=frozenset({"reasoning_leak"})),
    _chat("reasoning.switch", cost=6),
    _chat("reasoning.stream", targets=("server",), cost=6, explains=frozenset({"reasoning_leak"})),
    # The form of a server's responses
    _protocol("protocol.chat", cost=1),
    _protocol("protocol.tool_calls", cost=4),
    _protocol("protocol.completions", cost=1),
    _protocol("protocol.responses", cost=3),
    _protocol("protocol.messages", cost=3),
    _protocol("protocol.native", cost=3),
    _protocol("protocol.embeddings", explains=frozenset({"bad_vector"})),
    # A server's images
    _server("vision.projector", explains=_EVERY_REPLY),
    _server("vision.finite", needs=(Need.IMAGES,), explains=_BAD_NUMBERS | _EVERY_REPLY),
    _server("vision.state", needs=(*_GREEDY, Need.IMAGES), explains=_BAD_STATE),
    _server("vision.answers", needs=(Need.IMAGES,), explains=_EVERY_REPLY),
    _server("vision.colours", needs=(Need.IMAGES,), explains=_EVERY_REPLY),
    _server("vision.cache", needs=(Need.IMAGES,)),
    # A server's long prompts come late, because they may crash it.
    _server("backend.reference", needs=_GREEDY, reference=SAME_FILE, cost=6, explains=_BAD_NUMBERS),
    _server("length.sweep", cost=60, explains=_BAD_NUMBERS),
    _server("length.truncation", cost=20, explains=frozenset({"truncated_prompt"})),
    _server("embedding.batch", cost=3, explains=frozenset({"non_finite"})),
    _server("embedding.long_input", cost=3, explains=frozenset({"truncated_prompt"})),
    _server("state.lasting", needs=_GREEDY, cost=8, explains=_BAD_STATE),
)


def check(id: str, target: Target) -> Check:
    """The row of a check on this target. Raises KeyError if it has none."""
    for row in CHECKS:
        if row.id == id and target in row.targets:
            return row
    raise KeyError(id)


def selected(target: Target, only: Sequence[str] = (), *, has_original: bool = False) -> list[Check]:
    """The target's checks that --only names, by id or by group; all of them if it names none.

    An unknown name is an InputError. So is a group that has no checks here, but only if nothing else is chosen.
    """
    offered = [row for row in CHECKS if target in row.targets]
    if not has_original:
        if any(Need.ORIGINAL in row.needs for row in _named(offered, only)):
            raise InputError("the original checks need --original REPO or --original FOLDER")
        offered = [row for row in offered if Need.ORIGINAL not in row.needs]
    if not only:
        return offered

    chosen = _named(offered, only)
    known_names = {row.id for row in offered}
    if chosen:
        known_names |= {row.group for row in CHECKS}
    for name in only:
        if name not in known_names:
            groups = ", ".join(dict.fromkeys(row.group for row in offered))
            raise InputError(f"there is no check or group {name!r} here; the groups are {groups}")
    return chosen


def _named(rows: list[Check], names: Sequence[str]) -> list[Check]:
    return [row for row in rows if row.id in names or row.group in names]
