"""Detectors of text that was sampled from a broken distribution. They share what is declared here."""

from tokenglass.diagnostics.detectors.window import Detector


class GibberishDetector(Detector):
    """What every detector of gibberish reports."""

    kind = "gibberish"
    cause = (
        "The logits are close to noise: damaged weights, a backend fault, the wrong tokenizer or a very high --temp."
    )
    advice = "Run `tokenglass why`, or try again with --temp 0 -ngl 0 to rule out sampling and the GPU."
    explained_by = ("marker_leak", "mojibake", "repetition", "missing_spaces")
