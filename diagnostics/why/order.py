"""The one order in which causes are tested."""

from tokenglass.diagnostics.why.causes import (
    adapter,
    cache_type,
    computation,
    constraint,
    decoding,
    delivery,
    draw,
    exchange,
    grammar,
    messages,
    model_file,
    overrides,
    parser,
    repeatability,
    request,
    sampler,
    server,
    streaming,
    template,
    trained_length,
    truncation,
    vectors,
)
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, RuledOut, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry

# A fault in the runtime or the server. Once one is found, no trial on it would mean anything.
_MACHINERY = (request.CAUSE, truncation.CAUSE, streaming.CAUSE, parser.CAUSE, repeatability.SEED, computation.CAUSE)
# What the model was given to work with. All are tested, since one that is not blamed may still have a flaw.
_INPUTS = (
    decoding.CAUSE,
    messages.CAUSE,
    template.CAUSE,
    delivery.CAUSE,
    repeatability.PENALTIES,
    adapter.CAUSE,
    overrides.CAUSE,
    sampler.CAUSE,
    grammar.CAUSE,
    cache_type.CAUSE,
    model_file.CAUSE,
    constraint.CAUSE,
    trained_length.CAUSE,
)
# These hold only if nothing more definite does.
_REMAINDER = (server.CAUSE, draw.CAUSE)

# What the recorded response itself proves. These are always tested, and last, since a wrong reply matters more.
_EXCHANGE = (vectors.CAUSE, exchange.SETTINGS, exchange.PROTOCOL)

CAUSES = (*_MACHINERY, *_INPUTS, *_REMAINDER, *_EXCHANGE)


def test_causes(inquiry: Inquiry) -> dict[Cause, Ruling]:
    """The ruling of each cause that applies to the reply, as far as the tests went."""
    rulings: dict[Cause, Ruling] = {}
    for cause in CAUSES:
        blamed = [earlier for earlier, ruling in rulings.items() if isinstance(ruling, Blamed)]
        if blamed and not (blamed[0] in _INPUTS and cause in _INPUTS) and cause not in _EXCHANGE:
            continue
        ruling = cause.test(inquiry)
        if ruling is not None:
            rulings[cause] = ruling
        if isinstance(ruling, RuledOut):
            inquiry.ruled_out.add(cause.name)
        elif isinstance(ruling, Blamed):
            inquiry.blamed.add(cause.name)
    return rulings
