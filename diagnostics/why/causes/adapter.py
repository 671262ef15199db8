"""A LoRA adapter harms the model. It counts as one of the model's files."""

from tokenglass.diagnostics.why.causes import adapting
from tokenglass.diagnostics.why.causes.cause import Cause, Result
from tokenglass.diagnostics.why.inquiry import Inquiry


def test(inquiry: Inquiry) -> Result | None:
    other_ways = ", lower the adapter's scale, or check that it was trained on this model."
    return adapting.test(inquiry, ["lora"], "model_file", "The adapter", other_ways)


CAUSE = Cause("adapter", "the adapter", test)
