"""What other sampling settings would do to one token's alternatives.

The stored probabilities cannot tell that: a penalty acts on logits, and top-p on the whole vocabulary. So the model
draws that one token again, through the real samplers.
"""

from dataclasses import dataclass

from tokenglass.configs.schema import named
from tokenglass.engine import Backend, InputError, Listener, Reply, Request
from tokenglass.engine.conversations.entry import Entry, as_stored
from tokenglass.engine.conversations.reply_start import unrecorded
from tokenglass.engine.events import Alternative, Token
from tokenglass.tui.session import Session

_LAST_TOKENS = 48  # drawing a token again costs the cache all that follows it, so one near the end is chosen
_SHAPING = [name for name in named("Sampling") if name not in ("seed", "max_tokens", "stop", "stop_loops")]


@dataclass(frozen=True)
class SelectedToken:
    entry: Entry
    tokens: list[Token]
    index: int

    @property
    def token(self) -> Token:
        return self.tokens[self.index]


async def least_sure_near_end(session: Session, entry: Entry) -> SelectedToken | None:
    tokens = await session.tokens_of(entry)
    if not tokens:
        return None
    candidates = range(len(tokens))[-_LAST_TOKENS:]
    return SelectedToken(entry, tokens, max(candidates, key=lambda index: tokens[index].entropy or 0))


async def alternatives_now(session: Session, selected: SelectedToken) -> list[Alternative]:
    """The token's alternatives under the session's settings. Raises InputError, EngineError or Interrupted."""
    entry = selected.entry
    settings = session.request_settings()
    in_force = session.effective_settings(settings)
    written_with = entry.details.get("settings", {})
    if all(as_stored(getattr(in_force, name)) == as_stored(written_with.get(name)) for name in _SHAPING):
        return selected.token.top

    loaded = session.runner.loaded
    if session.live_reply:
        raise InputError("what this would do shows once the reply has ended")
    if not loaded or loaded.remote:
        raise InputError("only a loaded local model can draw the token again")
    if loaded.fingerprint != entry.details.get("fingerprint") or unrecorded(entry, selected.tokens):
        raise InputError("the loaded model did not write all of this reply, so it cannot draw the token again")
    prompt_settings = {name: written_with[name] for name in named("Prompt") if name in written_with}
    request = Request(
        session.conversation.messages(entry.parent),
        settings.changed(prompt_settings, max_tokens=1, resume_limit_mb=0),  # the cache on disk is to stay whole
        prefix_ids=[token.id for token in selected.tokens[: selected.index] if token.id is not None],
        conversation=session.conversation.id,
    )

    def draw_again(backend: Backend, listener: Listener) -> Reply:
        reply = Reply()
        for event in backend.generate(request):
            reply.add(event)
            listener(event)
        return reply

    reply = await session.runner.run(session.settings, draw_again)
    if not reply.tokens:
        raise InputError("the token was not drawn again")
    return reply.tokens[0].top
