"""Comparing a run with a reference: teacher forcing, KL divergence, layers, the logit lens and `diff`."""
