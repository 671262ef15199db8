"""Detectors of text that was sampled from a broken distribution. They share what is declared here."""

CAUSE = "The logits are close to noise: damaged weights, a backend fault, the wrong tokenizer or a very high --temp."
ADVICE = "Run `tokenglass why`, or try again with --temp 0 -ngl 0 to rule out sampling and the GPU."
EXPLAINED_BY = ("marker_leak", "mojibake", "repetition", "missing_spaces")
