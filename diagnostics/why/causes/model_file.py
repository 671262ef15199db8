"""The model's file or its projector is damaged, or was converted wrongly."""

from tokenglass.diagnostics.compare.reference import ORIGINAL, Basis
from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.why.causes import file_checks
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.causes.file_checks import Examination
from tokenglass.diagnostics.why.explanation import Verdict
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.model_file import ModelFile

_WITHOUT_ORIGINAL = Basis(
    "the CPU reference and the file alone", "a plausible but wrong value in the file, or a fault in every path"
)
_ORIGINAL_NOT_RUN = Basis("the CPU reference and the original's files", "a fault in every path of llama.cpp")


def test(inquiry: Inquiry) -> Ruling:
    """A file cannot be mended for a trial. So a failed check yields to any earlier cause that a trial blames."""
    file = inquiry.subject.file
    if isinstance(file, str):
        return NotTested(file)
    examined = file_checks.examination(inquiry)
    failure = examined.failure
    if failure and "setting" in failure.evidence:
        return NotTested("Its checks stopped at one that fails only with an adapter or an override.", examined.flaws)
    if failure:
        return _blamed(inquiry, examined, failure)
    if examined.crashed:
        first = examined.crashed[0]
        return NotTested(f"The engine failed in the check {first.id}: {first.summary}", examined.flaws, went_wrong=True)

    passed = sum(result.status == "pass" for result in examined.results)
    reason = f"It passes {passed} checks{'' if file.original else ' that need no original'}."
    if examined.flaws:
        reason += " What others found cannot cause what this reply shows."
    basis = None if inquiry.subject.recording.remote else _basis_of_a_pass(file, examined)
    return RuledOut(reason, basis, examined.flaws)


def _blamed(inquiry: Inquiry, examined: Examination, failure: Result) -> Blamed:
    check = table.check(failure.id, "local")
    explanation = inquiry.log.explanation
    explanation.first_layer = failure.evidence.get("first_layer")
    verdict: Verdict = "model_file"
    lead = "The model file is faulty"
    advice = failure.advice
    setting = None
    if check.group == "vision":
        lead = "The projector is faulty, or llama.cpp runs it wrongly on every path"
        setting = "mmproj"
    elif check.reference == ORIGINAL and _holds_the_originals_values(examined):
        explanation.first_position = failure.evidence.get("first_position")
        verdict = "runtime"
        lead = "The file is the original's, and llama.cpp computes it wrongly on every path"
        advice = "Try another build of llama.cpp, and report it."
    if inquiry.symptom.has_finding:
        lead += f", which can cause the {inquiry.symptom}"
    summary = f"{lead}. {failure.summary}"
    return Blamed(verdict, summary, advice, setting, basis=check.reference, tried=False, flaws=examined.flaws)


def _holds_the_originals_values(examined: Examination) -> bool:
    tensors = examined.passed("original.tensors")
    return bool(examined.passed("original.config") and tensors and not tensors.evidence["not_compared"])


def _basis_of_a_pass(file: ModelFile, examined: Examination) -> Basis:
    if not file.original:
        return _WITHOUT_ORIGINAL
    logits = examined.passed("original.logits")
    basis = ORIGINAL if logits else _ORIGINAL_NOT_RUN
    if file.ids is None:
        return basis._replace(blind_to=f"{basis.blind_to}, or the projector and this reply's own tokens")
    not_compared = len(file.ids) - logits.evidence["last_position"] - 1 if logits else 0
    if not_compared > 0:
        return basis._replace(blind_to=f"{basis.blind_to}, or the last {not_compared} tokens")
    return basis


CAUSE = Cause("model_file", "the model file", test)
