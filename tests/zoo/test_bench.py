"""`bench --kl-base` with the original checkpoint under transformers."""

from support import cli
from tokenglass.engine.models.sources.stores import STARTER


def test_a_checkpoint_is_the_reference(starter, starter_f16):
    flags = "--kl-base", STARTER, "--chunks", 1, "-c", 128, "-p", 8, "-n", 0, "-r", 1, "--json"
    exact, rounded = cli("bench", "-m", f"{starter_f16},{starter}", *flags).json
    assert exact["kl"] < 1e-4 < rounded["kl"] < 0.02
