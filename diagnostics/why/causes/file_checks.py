"""The doctor's checks of the model file, which the causes of the file, the adapter and the overrides all read."""

from dataclasses import dataclass, field

from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.model_file import ModelFile
from tokenglass.diagnostics.why.symptom import Symptom

# The template is a cause of its own, since another can replace the file's.
GROUPS = ("file", "weights", "tokenizer", "detokenizer", "vision", "original")
# These judge by how the model behaves, and a weak model may fail them. So they are left out if the original agrees.
BEHAVIOUR_GROUPS = ("quality",)


@dataclass
class Examination:
    results: list[Result] = field(default_factory=list)
    failure: Result | None = None  # the first that can explain the symptom; no check runs after it

    def passed(self, id: str) -> Result | None:
        return next((result for result in self.results if result.id == id and result.status == "pass"), None)

    @property
    def crashed(self) -> list[Result]:
        """Those in which the engine failed, which proves nothing about the file."""
        return [result for result in self.results if "error" in result.evidence]

    @property
    def flaws(self) -> list[str]:
        """What other checks found."""
        problems = [result for result in self.results if result.status in ("warn", "fail")]
        return [result.summary for result in problems if result is not self.failure and result not in self.crashed]


def can_explain(failure: Result, symptom: Symptom) -> bool:
    """Whether a failed check can cause this symptom or, in a reply with no finding, a wrong answer."""
    changes_this_prompt = failure.evidence.get("changes_this_prompt")
    if changes_this_prompt is False:
        return False
    if changes_this_prompt and not symptom:
        return True
    explains = table.check(failure.id, "local").explains
    return not explains.isdisjoint(symptom.kinds) if symptom.has_finding else table.WRONG_ANSWER in explains


def examination(inquiry: Inquiry) -> Examination:
    """Examine the file, once for all who ask. Without a file, there are no results."""
    return inquiry.shared(_examine)


def _examine(inquiry: Inquiry) -> Examination:
    examined = Examination()
    file = inquiry.subject.file
    if isinstance(file, str):
        return examined
    inquiry.log.doing("Checking the model file")
    _run(inquiry, file, GROUPS, examined)
    original_agrees = examined.passed("original.logits") and not file.settings.lora
    if not examined.failure and not original_agrees:
        _run(inquiry, file, BEHAVIOUR_GROUPS, examined)
    return examined


def _run(inquiry: Inquiry, file: ModelFile, groups: tuple[str, ...], examined: Examination) -> None:
    recording = inquiry.subject.recording
    has_projector = bool(recording.prompt and recording.prompt.projector)
    ids = [
        check.id
        for check in table.selected("local", has_original=bool(file.original))
        if check.group in groups and check.of_file and check.explains and check.id != "original.template"
        if has_projector or check.group != "vision"
    ]
    for result in file.examine(ids):
        examined.results.append(result)
        if result.status in ("warn", "fail") or result.id.startswith("original."):
            inquiry.log.step(f"{result.id}: {result.summary}")
        if result.shows_a_fault and can_explain(result, inquiry.symptom):
            inquiry.log.explanation.evidence[result.id] = result.evidence
            examined.failure = result
            return
