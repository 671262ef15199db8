"""What a check is given. Checks run in the worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenglass.configs.schema import Settings
from tokenglass.diagnostics import forcing
from tokenglass.diagnostics.divergence import REFERENCE, Limits
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine.host import Host
from tokenglass.engine.models.header import Header
from tokenglass.engine.native.model import Model

T = TypeVar("T")


@dataclass
class Exam:
    host: Host
    settings: Settings
    quick: bool = False
    tokenizer: str | None = None  # a tokenizer.json to compare with

    @property
    def header(self) -> Header:
        return self.host.header(self.settings)

    @property
    def reference(self) -> Settings:
        return self.settings.changed(REFERENCE)

    @property
    def model(self) -> Model:
        """The model on the CPU. It is valid until a context with other offload is opened."""
        return self.host.model(self.reference)

    @property
    def limits(self) -> Limits:
        """For runs with the user's settings. Measuring them replaces the open context, so read this first."""
        return forcing.limits(self.host, self.settings)

    def once(self, name: Any, make: Callable[[], T]) -> T:
        """Share a costly result between the checks of one examination."""
        if name not in self.host.memo:
            self.host.memo[name] = make()
        found: T = self.host.memo[name]
        return found


Check = Callable[[Exam], Result]
