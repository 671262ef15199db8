"""A RoPE flag or an --override-kv does not suit the model."""

from tokenglass.configs.schema import ADAPTING
from tokenglass.diagnostics.why.causes import adapting
from tokenglass.diagnostics.why.causes.cause import Cause, Result
from tokenglass.diagnostics.why.inquiry import Inquiry


def test(inquiry: Inquiry) -> Result | None:
    names = [name for name in ADAPTING if name != "lora"]
    return adapting.test(inquiry, names, "setup", "An override of the file's own values", ".")


CAUSE = Cause("overrides", "the overrides", test)
