"""What the causes may ask of a recorded reply, wherever it came from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenglass.configs import SPECS
from tokenglass.diagnostics.compare.reference import Basis
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.guesses import LocalModel
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects.model_file import ModelFile, require_finished
from tokenglass.diagnostics.why.symptom import Symptom, faults_of_the_exchange
from tokenglass.diagnostics.why.trials import Change
from tokenglass.engine import Backend, Message


class Runner(ABC):
    """One way to make the reply again."""

    place = ""  # where, if that is not where the reply was made

    @abstractmethod
    def run(self, change: Change, draw: int) -> Recording:
        """Make the reply with a change. Each draw has another seed or, if it is greedy, another wording.

        A failure of the engine or the server is in the result. A cancel raises Interrupted.
        """

    def describe(self, change: Change) -> str:
        """The start of a sentence about its trials."""
        words = f"{self.place}, {change.label}" if self.place else change.label
        return words[0].upper() + words[1:]


@dataclass(frozen=True)
class Comparison:
    """How the computation of a reply compares with a reference's."""

    agrees: bool | None  # None if they could not be compared
    account: str
    went_wrong: bool = False  # they could not be compared, for a reason that is itself a sign of a fault
    of_new_reply: bool = False  # what agrees is a new reply to the same request, and not the recorded one
    cache_explains: bool = False  # they differ, but so does the reference from itself with the same quantised cache


class Cure(NamedTuple):
    """A flag of the runtime with which the fault was seen to go."""

    setting: str | None  # None if it takes several
    flag: str


@dataclass(frozen=True)
class Diagnosis:
    """What more is known of a wrong computation."""

    summary: str
    cures: list[Cure] = field(default_factory=list)
    advice: str = ""  # if it has no cure, or may not be a bug


class TemplateInUse(NamedTuple):
    """Whose chat template made the prompt. The owner is also the verdict on a fault in it."""

    owner: Literal["model_file", "setup", "server"]
    file: str | None = None  # what gives it to a local run; None for the file's own
    runs_here: bool = True  # a local run renders it as the reply's runtime did


class Subject(ABC):
    """A recorded reply, with the means to look into it and to run it again."""

    runtime_verdict: Literal["runtime", "server"]  # for a fault in what computed it
    reference: Basis  # what its computation is compared with
    basis: Basis  # what a verdict rests on if that could not be done

    backend: Backend  # the engine or the endpoint that made it
    runner: Runner  # the way in which it was made
    messages: list[Message]  # the conversation that the model was to see

    context: int | None = None  # a server's, in tokens: it does not say when a reply has filled that

    # Its set-up, by the settings' names. What is not known is left out.
    sampling: dict[str, Any]
    other_samplers: Mapping[str, Any] = {}  # those that only a server has, each with the value that turns it off
    runtime: dict[str, Any]  # adapters, overrides, RoPE and cache types

    def __init__(self, recording: Recording, log: Log) -> None:
        self.recording = recording
        self.log = log
        self.symptom = Symptom.of(recording)
        self.prompt_tokens = recording.prompt_tokens
        if self.symptom:
            log.step(f"The fault to explain is the {self.symptom}.")
        elif faults_of_the_exchange(recording):
            log.step("The fault to explain is in the exchange.")
        else:
            log.step("No detector finds a fault in the reply.")

    @property
    @abstractmethod
    def file(self) -> ModelFile | str:
        """Its model file, or a sentence on why that cannot be run here."""

    @property
    @abstractmethod
    def template(self) -> TemplateInUse:
        """Whose chat template made its prompt."""

    @abstractmethod
    def prompt(self, change: Change) -> str | None:
        """The prompt that the model gets after a change, where that can be seen."""

    @abstractmethod
    def runner_for(self, change: Change) -> Runner | None:
        """The way to run it with this change that is nearest to how it was made."""

    @abstractmethod
    def repeats(self) -> bool:
        """Whether the very same request gives the fault again."""

    @property
    def lossy_cache(self) -> dict[str, str]:
        """Those of its cache types that are known to round more than the reference's."""
        types = {name: self.runtime.get(name, "f16") for name in ("cache_type_k", "cache_type_v")}
        return {name: cache_type for name, cache_type in types.items() if cache_type not in ("f16", "f32")}

    @property
    @abstractmethod
    def comparison(self) -> Comparison:
        """How its computation compares with a reference that has the same set-up. It is found once."""

    @abstractmethod
    def diagnose(self) -> Diagnosis:
        """Narrow down a computation that differs from its reference."""

    @abstractmethod
    def client(self) -> Client:
        """The doctor's client for its engine or its server."""

    def examine(self, ids: Sequence[str]) -> list[Result]:
        """The results of these checks of the doctor's, on its engine or its server."""
        if not ids:
            return []
        results = list(examine(self.backend, self.client().settings, ids, quick=True, listener=self.log.listen))
        for result in results:
            require_finished(result)
            self.log.step(f"{result.id}: {result.summary}")
        return [result for result in results if result.id in ids]

    @abstractmethod
    def local_model(self) -> LocalModel | None:
        """What can score the words that it guessed."""

    @abstractmethod
    def prepare_report(self) -> None:
        """Add the command that shows the fault, and the facts of its set-up, to an explanation that has its verdict."""

    def describe(self, values: Mapping[str, Any]) -> str:
        """How its user gives settings these values."""
        return " ".join(map(as_flag, values, values.values()))

    def is_server_default(self, name: str) -> bool:
        """Whether a sampler's value comes from a server's own set-up, and not from the request."""
        return False


def as_flag(name: str, value: Any) -> str:
    spec = SPECS[name]
    return f"no {spec.flags[0]}" if value in (None, ()) else spec.as_flag(value)
