"""What a check is given. Checks run in the worker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.schema import adapted
from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import PLAIN_CPU, REFERENCE, Limits
from tokenglass.diagnostics.compare.reference import Reference
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.model import Model

__all__ = ["Check", "Exam", "Inconclusive", "Result", "group"]
T = TypeVar("T")


@dataclass
class Exam:
    lab: Lab
    settings: Settings
    quick: bool = False
    tokenizer: str | None = None  # a tokenizer.json to compare with
    ids: list[int] | None = None  # a reply's own tokens, for the original to run

    @property
    def header(self) -> Header:
        return self.lab.header(self.settings)

    @property
    def reference(self) -> Settings:
        return self.settings.changed(REFERENCE)

    def plain(self, **values: Any) -> Reference:
        return forcing.Local(PLAIN_CPU, self.reference.changed(values))

    @property
    def model(self) -> Model:
        """The model on the CPU. A context with other offload closes it."""
        return self.lab.model(self.reference)

    @property
    def limits(self) -> Limits:
        """For runs with the user's settings. Measuring them replaces the open context, so read this first."""
        return forcing.limits(self.lab, self.settings)

    def answering(self, question: str) -> list[int] | None:
        """The tokens that lead up to an answer in the model's own template. None if it has none that renders."""
        with suppress(InputError):
            prompter = Prompter(self.model.vocab, self.header.metadata)
            return prompter.answering(question, self.settings.changed(template=None))
        return None

    def attributed(self, check: "Check") -> Result:
        """Run a check of the file, which is not blamed for a failure that goes with an adapter or an override."""
        if (result := check(self)).status != "fail":
            return result
        given = adapted(settings := self.lab.advised(self.settings))
        for left_out in [[each] for each in given] + [given] * (len(given) > 1):
            plain = settings.changed({each: SPECS[each].default for each in left_out})
            if check(replace(self, settings=plain)).status != "fail":
                flags = " ".join(SPECS[each].as_flag(getattr(settings, each)) for each in left_out)
                result.summary = f"With {flags}: {result.summary} The file alone passes."
                result.evidence["setting"], result.advice = left_out[0], f"Leave out {SPECS[left_out[0]].flags[0]}."
                break
        return result

    def once(self, name: Any, make: Callable[[], T]) -> T:
        """Share a costly result between the checks of one examination."""
        if (key := (name, self.lab.identity(self.settings))) not in self.lab.memo:
            self.lab.memo[key] = make()
        return cast(T, self.lab.memo[key])


Check = Callable[[Exam], Result]
