"""The one order in which causes are tested."""

from tokenglass.diagnostics.why.causes import (
    adapter,
    cache_type,
    computation,
    constraint,
    decoding,
    draw,
    grammar,
    messages,
    model_file,
    overrides,
    parser,
    request,
    sampler,
    server,
    streaming,
    template,
    trained_length,
    truncation,
)
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, RuledOut, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry

# A fault in the runtime or the server. Once one is found, no trial on it would mean anything.
_MACHINERY = (request.CAUSE, truncation.CAUSE, parser.CAUSE, streaming.CAUSE, computation.CAUSE)
# What the model was given to work with. All are tested, since one that is not blamed may still have a flaw.
_INPUTS = (
    decoding.CAUSE,
    messages.CAUSE,
    template.CAUSE,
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

CAUSES = (*_MACHINERY, *_INPUTS, *_REMAINDER)


def test_causes(inquiry: Inquiry) -> dict[Cause, Ruling]:
    """The ruling of each cause that applies to the reply, as far as the tests went."""
    rulings: dict[Cause, Ruling] = {}
    for cause in CAUSES:
        blamed = [earlier for earlier, ruling in rulings.items() if isinstance(ruling, Blamed)]
        if blamed and not (blamed[0] in _INPUTS and cause in _INPUTS):
            break
        ruling = cause.test(inquiry)
        if ruling is not None:
            rulings[cause] = ruling
        if isinstance(ruling, RuledOut):
            inquiry.ruled_out.add(cause.name)
    return rulings
