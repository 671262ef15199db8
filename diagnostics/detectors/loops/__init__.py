"""Detectors of loops: exact repetition, and the kinds that have no fixed period. They share what is declared here."""

from tokenglass.diagnostics.detectors.window import Detector, topic

CAUSE = "The model is in a loop: sampling is too narrow for it, or the runtime computed the prompt wrongly."
ADVICE = "Run `tokenglass why` to tell which. If it is sampling, raise --temp or --repeat-penalty."

# Near these words, repetition is meant: it is a song, or it was asked for.
SONG_TOPIC = topic(
    r"chorus|refrain|verse\b|lyrics|outro|song|chant|mantra|\w+ times:"
    r"|times,? as (?:you )?(?:asked|requested)|estribillo|副歌|サビ|припев"
)


class LoopDetector(Detector):
    """What every detector of loops reports."""

    kind = "repetition"
    cause = CAUSE
    advice = ADVICE
