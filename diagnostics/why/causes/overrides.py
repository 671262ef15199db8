"""A RoPE flag or an --override-kv does not suit the model."""

from tokenglass.configs.schema import ADAPTING
from tokenglass.diagnostics.why.causes import model_change
from tokenglass.diagnostics.why.causes.cause import Cause, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry


def test(inquiry: Inquiry) -> Ruling | None:
    names = [name for name in ADAPTING if name != "lora"]
    return model_change.test(inquiry, names, "setup", "An override of the file's own values", ".")


CAUSE = Cause("overrides", "the overrides", test)
