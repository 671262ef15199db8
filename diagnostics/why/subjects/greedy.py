"""Whether a server's likeliest tokens are those of its file."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from tokenglass.configs import SPECS
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.subjects.request_runner import RequestRunner
from tokenglass.diagnostics.why.subjects.server_file import Score, ServerFile
from tokenglass.diagnostics.why.trials import RANK_CHANGING_SAMPLERS, Change, Outcome, is_set
from tokenglass.engine import structured
from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.servers.server import Server
from tokenglass.engine.text.parser import Text

_MOST_CHARACTERS_SCORED = 4000


class CannotScore(Exception):
    """The message is a sentence that says why not."""


def neutral_samplers(server: Server) -> dict[str, Any]:
    """The values with which a server's reply is made of its likeliest tokens."""
    return {"temperature": 0} | {name: SPECS[name].default for name in RANK_CHANGING_SAMPLERS} | server.other_samplers


def needed_changes(server: Server, sampling: dict[str, Any]) -> dict[str, Any]:
    """Those of the neutral values that differ from the samplers that are known to be in force."""
    neutral = neutral_samplers(server)
    return {name: value for name, value in neutral.items() if is_set(sampling, name, off=value)}


def greedy_body(server: Server, runner: RequestRunner) -> Record:
    """The request with nothing that moves the likeliest token, and asking for the count of its prompt.

    A server that is not known may refuse a field that it lacks, so it is sent only those that the request had.
    """
    values = needed_changes(server, runner.sampling)
    if server.is_known:
        values |= {name: off for name, off in neutral_samplers(server).items() if name not in server.sent_only_when_set}
    body = runner.with_samplers(runner.body, values | {"temperature": 0, "stop": ()})
    if server.takes_extensions(runner.api):
        body = body | server.greedy_fields
    return runner.counted(body)


@dataclass
class Scorer:
    endpoint: Endpoint
    file: ServerFile

    def score(self, reply: Recording) -> Score:
        """Raises CannotScore if the two sides would not be given the same, or the server's tokens are out of reach."""
        request = reply.request
        chunks = _chunks(reply)
        if reply.error and not chunks:
            raise CannotScore("The server gave no greedy reply to compare.")
        if request.images:
            raise CannotScore("A reply to an image cannot be compared with its file.")
        if structured.constrains(request.settings):
            raise CannotScore("A reply under a schema or a grammar cannot be compared with its file.")
        if not all(isinstance(part, Text) for part in reply.parts):
            raise CannotScore("The server sets calls or reasoning apart, so its tokens cannot be rebuilt.")
        if not chunks:
            raise CannotScore("The server's greedy reply is empty, so it has no token to compare.")

        prompt = self._prompt_of(reply)
        if prompt is None and not reply.prompt_tokens:
            raise CannotScore("The server shows neither its prompt nor a count of its tokens.")
        after_prefill = _chunks(reply, start=echoed_length(reply))
        if not after_prefill:
            raise CannotScore("The server's greedy reply adds nothing to the start that it was given.")
        score = self.file.score(reply, after_prefill, prompt)
        if score.implausible and after_prefill != chunks:  # it may be the model that wrote those words again
            with_prefill = self.file.score(reply, chunks, prompt)
            score = score if with_prefill.implausible else with_prefill
        if reply.prompt_tokens and score.prompt_tokens != reply.prompt_tokens:
            counts = f"{reply.prompt_tokens:,} tokens there and {score.prompt_tokens:,} here"
            raise CannotScore(f"The prompt has {counts}, so the two would not be given the same.")
        return score

    def is_implausible_with_its_cache(self, reply: Recording) -> bool:
        """Whether the file's own greedy reply, made here with the server's cache types, is implausible too."""
        likeliest = {name: SPECS[name].default for name in RANK_CHANGING_SAMPLERS} | {"temperature": 0}
        chunks = _chunks(self.file.run(Change("greedy", likeliest), draw=0))
        return bool(chunks and self.file.score(reply, chunks, self._prompt_of(reply)).implausible)

    def _prompt_of(self, reply: Recording) -> str | None:
        return None if reply.request.settings.raw else self.endpoint.rendered(reply.request)

    def outcome(self, reply: Recording) -> Outcome:
        """Whether another greedy reply has an implausible token too."""
        try:
            return Outcome.REPRODUCED if self.score(reply).implausible else Outcome.CLEAN
        except CannotScore:
            return Outcome.INCONCLUSIVE


def echoed_length(reply: Recording) -> int:
    """How much of a reply repeats the start that its request gave it. llama-server sends that back."""
    messages = reply.request.messages
    prefill = messages[-1].content if messages and messages[-1].role == "assistant" else ""
    return next((len(text) for text in (prefill, prefill.strip()) if reply.text.startswith(text)), 0)


def _chunks(reply: Recording, start: int = 0) -> list[str]:
    """The text to score, in the pieces in which it came. The token limit may have cut its last character."""
    text = reply.text.rstrip("\ufffd")[: start + _MOST_CHARACTERS_SCORED]
    ends = [end for end in accumulate(len(token.text) for token in reply.tokens) if end > start]
    return [text[first:end] for first, end in pairwise([start, *ends, len(text)]) if text[first:end]]
