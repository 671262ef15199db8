"""A quantised KV cache works as it should, and loses too much for this model."""

from tokenglass.diagnostics.why.causes import reset
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, Ruling, unblamed
from tokenglass.diagnostics.why.inquiry import Effect, Inquiry


def test(inquiry: Inquiry) -> Ruling | None:
    """Some models have a few very large values in their keys, beside which a block's others round to nothing."""
    subject = inquiry.subject
    if not subject.lossy_cache:
        return None
    lossless = dict.fromkeys(subject.lossy_cache, "f16")
    flag = subject.describe(lossless)
    setting = next(iter(lossless))
    if subject.comparison.cache_explains:
        summary = (
            f"This model does not bear {subject.describe(subject.lossy_cache)}: with that alone, the CPU reference "
            f"goes wrong too. {subject.comparison.account}"
        )
        return Blamed("setup", summary, f"Use {flag}.", setting, flag, basis=subject.reference)
    if not inquiry.symptom:
        return None
    experiment = reset.undo_together(inquiry, lossless).experiment
    if experiment.effect is not Effect.CURES:
        return unblamed(experiment)
    summary = f"The quantised cache causes the {inquiry.symptom}. {experiment.account}"
    return Blamed("setup", summary, f"Use {flag}.", setting, flag)


CAUSE = Cause("cache_type", "the cache's type", test)
