"""A request against the one before it in its conversation: why the server's prompt cache missed, and at what cost."""

from dataclasses import dataclass

from tokenglass.diagnostics.tap.conversations import PastRequest, Section
from tokenglass.engine import Reply
from tokenglass.engine.remote import billing_line
from tokenglass.engine.remote.servers.server import Server
from tokenglass.engine.text.prefix import common_prefix_length

_EXCERPT_RADIUS = 24  # characters on each side of a difference
# The cache has missed if it served less than this share of the shorter of two prompts, less the slack.
_HIT_SHARE = 0.9
_HIT_SLACK_TOKENS = 8
_TEMPLATE_TOKENS = 16  # at most, before the text of the first message


@dataclass
class CacheMiss:
    reason: str  # without the conversation's text
    excerpt: str = ""  # the text around the difference, to follow `reason`
    tokens: int | None = None  # that the server read again; None if it does not tell what it had cached
    ms: float | None = None  # their share of the wait for the prompt


def cache_miss(old: PastRequest, new: PastRequest, reply: Reply, server: Server | None) -> CacheMiss | None:
    """None if the server reused what it could."""
    cached = reply.cached_tokens
    reusable = min(old.read_tokens or 0, new.read_tokens or 0)
    if cached is not None and reusable and cached >= _HIT_SHARE * reusable - _HIT_SLACK_TOKENS:
        return None
    changed = [name for name, value in new.options.items() if value != old.options[name]]
    miss = _difference(old, new, cached, server)
    if new.context != old.context:
        miss = CacheMiss("the request has another context size than the one before, so the model was loaded again")
    elif miss is None and changed and cached is not None:
        miss = CacheMiss(f"{changed[0]} differs from the request before, which can change the start of the prompt")
    if miss is None:
        if cached is None or not reusable or (cached and old.has_reasoning):  # a template may drop that
            return None
        miss = CacheMiss("the request only adds to the one before, so the server let its cache go, or keeps none")
    if cached is not None and reusable and new.read_tokens:
        miss.tokens = reusable - cached
        waited_ms = reply.prompt_ms
        miss.ms = round(waited_ms * miss.tokens / (new.read_tokens - cached), 3) if waited_ms is not None else None
    return miss


def only_adds(old: PastRequest, new: PastRequest) -> bool:
    difference = _first_difference(_without_billing_value(old), _without_billing_value(new))
    return difference is None and (old.options, old.context) == (new.options, new.context)


def _difference(old: PastRequest, new: PastRequest, cached: int | None, server: Server | None) -> CacheMiss | None:
    """The first difference that the server minds."""
    first = _first_difference(old.sections, new.sections)
    value_end = billing_line.end_of_changing_value(new.sections[0].text)
    if first is None or value_end is None:
        return first
    other = _first_difference(_without_billing_value(old), _without_billing_value(new))
    was_read_past = cached is not None and cached > value_end + _TEMPLATE_TOKENS
    if was_read_past or (server and server.ignores_billing_header):
        return other
    if other and other != first:  # the server may mind both
        other.excerpt += ". Before that, Claude Code's `cch=` changes too, which only some servers ignore"
    return other or first


def _without_billing_value(request: PastRequest) -> list[Section]:
    first, *rest = request.sections
    return [first._replace(text=billing_line.with_constant_value(first.text)), *rest]


def _first_difference(old: list[Section], new: list[Section]) -> CacheMiss | None:
    """Where the new request departs from the old one. None if it only adds to it."""
    for before, after in zip(old, new, strict=False):
        extends_the_last = before.label == old[-1].label and after.text.startswith(before.text)
        if before == after or extends_the_last:
            continue
        position = common_prefix_length(after.text, before.text)
        around = slice(max(0, position - _EXCERPT_RADIUS), position + _EXCERPT_RADIUS)
        verb = "differ" if after.label == "the tools" else "differs"
        return CacheMiss(
            reason=f"{after.label} {verb} from the request before at character {position}",
            excerpt=f": {before.text[around]!r} became {after.text[around]!r}",
        )
    return None
