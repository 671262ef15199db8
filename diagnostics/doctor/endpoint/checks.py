"""The functions of a server's checks, by id."""

from collections.abc import Callable

from tokenglass.diagnostics.doctor.chat import checks as chat_checks
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import (
    embedding,
    length,
    projector,
    protocol,
    reference,
    sampler,
    state,
    text,
)
from tokenglass.diagnostics.doctor.result import Result, group

FUNCTIONS: dict[str, Callable[[Client], Result]] = {
    **chat_checks.FUNCTIONS,
    **group("state", state.repeat, state.isolation, state.lasting),
    **group("quality", text.short_replies),
    **group("detokenizer", text.split_characters, text.dropped_characters, text.markers, text.mojibake, text.stream),
    **group("template", text.special_tokens),
    **group("sampler", sampler.greedy, sampler.seed, sampler.max_tokens, sampler.stop, sampler.penalties),
    **group("protocol", protocol.chat, protocol.tool_calls, protocol.completions, protocol.responses),
    **group("protocol", protocol.messages, protocol.native, protocol.embeddings),
    **group("vision", projector.projector, projector.finite, projector.state),
    **group("backend", reference.reference),
    **group("length", length.sweep, length.truncation),
    **group("embedding", embedding.batch, embedding.long_input),
}
