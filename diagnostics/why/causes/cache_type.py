"""A quantised KV cache loses no more than it should, and that is still too much for this model."""

from tokenglass.diagnostics.why.causes import undoing
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, Result, unblamed
from tokenglass.diagnostics.why.inquiry import Inquiry

_LOSSLESS = ("f16", "f32")


def test(inquiry: Inquiry) -> Result | None:
    runtime = inquiry.subject.runtime
    lossy = [name for name in ("cache_type_k", "cache_type_v") if runtime.get(name, "f16") not in _LOSSLESS]
    if not lossy or not inquiry.symptom:
        return None
    undone = undoing.undo_together(inquiry, dict.fromkeys(lossy, "f16"))
    if not undone.cures:
        return unblamed(undone.experiment)
    summary = f"The quantised cache causes the {inquiry.symptom}. {undone.experiment.account}"
    return Blamed("setup", summary, f"Use {undone.flag}.", undone.setting, undone.flag)


CAUSE = Cause("cache_type", "the cache's type", test)
