from contextlib import closing

import pytest

from tokenglass.engine.worker.lab import Lab


@pytest.fixture
def lab():
    with closing(Lab(lambda event, now=False: None)) as opened:
        yield opened
