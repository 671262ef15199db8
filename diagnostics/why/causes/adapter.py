"""A LoRA adapter harms the model. It counts as one of the model's files."""

from tokenglass.diagnostics.why.causes import model_change
from tokenglass.diagnostics.why.causes.cause import Cause, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry


def test(inquiry: Inquiry) -> Ruling | None:
    other_ways = ", lower the adapter's scale, or check that it was trained on this model."
    return model_change.test(inquiry, ["lora"], "model_file", "The adapter", other_ways)


CAUSE = Cause("adapter", "the adapter", test)
