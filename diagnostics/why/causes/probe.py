"""A probe tests something that a server's request relies on, and that no single reply can show."""

from collections.abc import Callable

from tokenglass.diagnostics.why.causes.cause import NotTested, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.engine.remote.errors import Refused


def probe(test: Callable[[ServerReply, Inquiry], Ruling | None]) -> Callable[[Inquiry], Ruling | None]:
    """Make a cause's test of a function. It applies only to a server's text, and does not need the server's key."""

    def test_if_possible(inquiry: Inquiry) -> Ruling | None:
        server = inquiry.subject
        if not isinstance(server, ServerReply) or server.runner.api.embeds:
            return None
        try:
            return test(server, inquiry)
        except Refused:  # a trial raises only a refused key
            return NotTested(needs_key(server))

    return test_if_possible


def needs_key(server: ServerReply) -> str:
    return f"The request can be sent again only with the server's key: put that in ${server.settings.api_key_env}."
