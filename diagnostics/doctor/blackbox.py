"""`examine` with the order of arguments that `diagnostics.blackbox.runner` was released with."""

from typing import Any

from tokenglass.diagnostics.doctor import runner
from tokenglass.engine import ignore


def examine(
    endpoint: Any, settings: Any, only: Any = (), quick: bool = False, reference: Any = None, listener: Any = ignore
) -> Any:
    return runner.examine(endpoint, settings, only, quick, listener, reference=reference)
