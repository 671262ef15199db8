"""The reply that the speed measurements share, and its speed against the bare loop."""

import subprocess

from pairs import TOKENGLASS, interleaved, report

from tokenglass.diagnostics import traces

STORY = "Write a long story about a lighthouse keeper."
TOKENS = 96
STORY_FLAGS = ("-n", str(TOKENS), "--ignore-eos", "--draft", "off")
MIN_PAIRS = 3  # for the slow parts, which run only a share of --pairs


def run(model, prompt, *flags):
    """Runs the real command, streaming to a pipe with its trace and detectors on, and returns the trace's recording."""
    command = [TOKENGLASS, "run", "-m", model, "--seed", "1", *map(str, flags), prompt]
    subprocess.run(command, capture_output=True, check=True)
    return latest_recording()


def latest_recording():
    return traces.load(traces.find(None))


def report_against_bare_loop(name, measure, bare, reply, pairs):
    """Reports the rate that `measure()` returns, against the bare loop's on the tokens of `reply`."""
    report(name, interleaved(pairs, lambda _: measure(), lambda _: bare.decode_rate(reply.prompt.ids, reply.ids)))
