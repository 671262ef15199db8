"""A server's recorded request, sent again with changes, and what comes of it."""

import json
from dataclasses import replace
from typing import Any

from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import STRUCTURAL
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.shrinking import replaced
from tokenglass.engine import EngineError, InputError, InternalError, Interrupted, Listener
from tokenglass.engine.events import ENDED, Exchange, Progress
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.apis import api_of
from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import NOT_ABOUT_THE_REQUEST, Refused, Unreachable, is_client_error
from tokenglass.engine.remote.launch import LaunchedServer

ERROR = "error"


def symptoms(recording: Recording) -> list[str]:
    """The kinds of its findings, or else that it failed."""
    failed = recording.error and recording.failure and not recording.cut_short
    return list(dict.fromkeys(str(finding.kind) for finding in recording.faults)) or [ERROR] * bool(failed)


def _shown_by(recording: Recording) -> int:
    """Tokens that are enough for its loop to be seen, with some to spare."""
    start, more = recording.token_at(next(f.start for f in recording.faults if f.kind == "repetition")), 128
    while start + more < len(recording.tokens):
        found = scan_text("".join(token.text for token in recording.tokens[: start + more]))
        if any(finding.kind == "repetition" for finding in found):
            break
        more *= 2
    return start + more * 3 // 2


class Resending:
    """The address and the key are the endpoint's own: a trace may come from anyone."""

    def __init__(
        self, endpoint: Endpoint, recording: Recording, listener: Listener, launched: LaunchedServer | None
    ) -> None:
        self.launched = launched
        self.endpoint, self.recording, self.listener, self.wanted = endpoint, recording, listener, symptoms(recording)
        place = {name: getattr(endpoint.settings, name) for name in ("url", "api_key_env", "timeout")}
        name = recording.request.settings.model or (recording.loaded.name if recording.loaded else None)
        seed = recording.prompt.seed if recording.prompt else None
        self.settings = recording.request.settings.changed(place, model=name or None, seed=seed, trace=False)
        self.loaded = endpoint.load(settings=self.settings)
        given = recording.prompt and recording.prompt.exchange
        if given and given.missing_images:
            raise InputError("that request cannot be sent again: its images are not in `images/` beside the trace")
        self._sent = given or endpoint.prepare(replace(recording.request, settings=self.settings, scored=False))
        self.api = api_of(self._sent)
        self.body = self._bounded(self._sent.body)
        self._known: dict[str, Recording] = {}

    def _bounded(self, body: Record) -> Record:
        """With a seed, and with room for the fault but not for a loop to the end of the context."""
        recording, given = self.recording, self.api.sampling(body)
        key = "max_completion_tokens" if "max_completion_tokens" in given else self.api.limit_key
        if self.api.embeds or (self.wanted == [ERROR] and (key in given or is_client_error(recording.status))):
            return body  # what was refused may be the limit itself
        length = recording.completion_tokens or len(recording.tokens)
        room = max(256, 2 * length) if {*self.wanted} & {*STRUCTURAL} else max(64, length)
        if "repetition" in self.wanted and recording.tokens[1:]:
            room = min(room, _shown_by(recording))
        room = 1 if self.wanted == ["truncated_prompt"] else room
        body = self.setting(body, key, min(room, own) if isinstance(own := given.get(key), int) and own > 0 else room)
        return self.setting(body, "seed", 1) if self.api.takes_seed and given.get("seed") in (None, -1) else body

    def setting(self, body: Record, key: str, value: Any) -> Record:
        return replaced(body, (*self.api.sampling_place, key), value)

    def counted(self, body: Record) -> Record:
        """Asking for the counts of tokens."""
        return self.api.asking_for_usage(body) if self.api.is_streamed(body) else body

    def uncached(self, body: Record) -> Record:
        """A cached prompt is not prefilled, which would hide a fault of the prefill."""
        server = self.endpoint.server
        return body | server.cache_bypass if server.is_known else body

    def exchange(self, body: Record) -> Exchange:
        return Exchange(self._sent.path, body, self.api.is_streamed(body))

    def send(self, body: Record, label: str, anew: bool = False) -> Recording:
        """The reply is remembered, unless it is wanted `anew`."""
        if anew or (key := json.dumps(body)) not in self._known:
            self.listener(Progress(f"Sending it again, {label}"))
            reply = Recording(request=bodies.read(self.exchange(body), self.settings))
            reply.request.settings = reply.request.settings.changed(self.settings.values("Model"))
            if self.launched and not self.launched.answers():  # the last request may have crashed it
                self.launched.start(self.launched.running)
            try:
                record(self.endpoint, reply)
            except EngineError as error:
                busy = isinstance(error, Refused) and error.status in NOT_ABOUT_THE_REQUEST
                if busy or isinstance(error, Unreachable | InternalError):  # those say nothing about this request
                    raise
            if reply.finish_reason == "cancelled":
                raise Interrupted
            if anew:
                return reply
            self._known[key] = reply
        return self._known[key]

    def fails(self, reply: Recording) -> bool:
        """In the way that the recorded one did."""
        if self.wanted == [ERROR]:
            return (reply.error or "")[:48].strip("0123456789") == (self.recording.error or "")[:48].strip("0123456789")
        return bool({*symptoms(reply)} & {*self.wanted})

    def is_clean(self, reply: Recording) -> bool:
        """A fault in a call or in JSON shows only in a reply that ends."""
        return not symptoms(reply) and (reply.finish_reason in ENDED or not {*self.wanted} & {*STRUCTURAL})
