"""What earlier exchanges show about a new one: its conversation, a miss of the cache, a cut prompt, a bad vector."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.vectors import Vector, bad_vector
from tokenglass.diagnostics.tap.cache_miss import CacheMiss, cache_miss, only_adds
from tokenglass.diagnostics.tap.conversations import Conversations, PastRequest
from tokenglass.engine import Reply, Request
from tokenglass.engine.events import Done
from tokenglass.engine.remote.apis import api_of
from tokenglass.engine.remote.servers.server import Server

_CLEAR_GROWTH_TOKENS = 8  # a conversation has grown if it gained more than this
_REMEMBERED_VECTORS = 10_000


@dataclass
class HistoryEvidence:
    conversation: int | None = None
    miss: CacheMiss | None = None
    truncation: str | None = None  # the sign that the server read only part of the prompt


class History:
    """What the tap remembers of its one server."""

    def __init__(self) -> None:
        self._conversations = Conversations()
        self._counts_cached_tokens = False  # it has done so in an API that requires the count
        self._widths: dict[str, int] = {}  # of the latest vectors, by what decides their width
        self._wordings: dict[bytes, bytes] = {}  # of the text that each vector was for, by the vector's digest

    def conversation_of(self, request: Request) -> int | None:
        """The conversation that a request goes on with, if it does."""
        old = self._conversations.predecessor(PastRequest.of(request))
        return old.conversation if old else None

    def add(self, request: Request, reply: Reply, server: Server | None) -> HistoryEvidence:
        """Remember an exchange, and compare it with the one before it in its conversation."""
        assert request.verbatim
        api = api_of(request.verbatim)
        body = request.verbatim.body
        if api.requires_cached_count and reply.done:
            self._drop_filler_count(reply.done, server)
        new = PastRequest.of(request)
        new.take_reply(reply)
        old = self._conversations.add(new)
        evidence = HistoryEvidence(new.conversation)
        if old is None or reply.done is None or not (reply.tokens or reply.prompt_tokens):
            return evidence
        if not api.holds_whole_conversation(body):
            return evidence
        may_shrink = body.get("suffix") or body.get("truncation") == "auto"  # a suffix is not among the messages
        if only_adds(old, new) and _stopped_growing(old, new) and not may_shrink:
            counts = f"from {old.read_tokens:,} to {new.read_tokens:,}"
            evidence.truncation = f"The conversation grew, but the tokens that the server read went {counts}"
        else:
            evidence.miss = cache_miss(old, new, reply, server)
        return evidence

    def _drop_filler_count(self, done: Done, server: Server | None) -> None:
        """0 cached tokens is no figure until the server is known to count them."""
        if done.cached_tokens or (server and server.counts_cached_tokens):
            self._counts_cached_tokens = True
        if not self._counts_cached_tokens:
            done.cached_tokens = None

    def add_vectors(self, request: Request, vectors: list[Vector]) -> Iterator[Finding]:
        """Remember the vectors of a response, and give the findings that only earlier ones show."""
        if not vectors or not request.verbatim:
            return
        asked = f"{request.settings.model} {request.verbatim.body.get('dimensions')}"
        width = vectors[0].width
        earlier_width = self._widths.get(asked, width)
        self._widths[asked] = width
        if width != earlier_width:
            message = f"The vectors have {width:,} dimensions, and this model's had {earlier_width:,} before."
            yield bad_vector("width", message)

        if len(self._wordings) > _REMEMBERED_VECTORS:
            self._wordings.clear()
        for number, vector in enumerate(vectors, 1):
            if vector.is_zero or not vector.digest or not vector.wording:
                continue
            if self._wordings.setdefault(vector.digest, vector.wording) != vector.wording:
                yield bad_vector("same", f"Text {number} has the very same vector as another text had before.")
                return


def _stopped_growing(old: PastRequest, new: PastRequest) -> bool:
    """Whether the server read no more tokens than before, though the conversation has clearly grown."""
    if not old.read_tokens or not new.read_tokens:
        return False
    if old.has_reasoning:  # a template may rightly drop that from the next prompt
        return False
    has_grown = new.least_tokens > old.least_tokens + _CLEAR_GROWTH_TOKENS
    return has_grown and new.read_tokens <= old.read_tokens
