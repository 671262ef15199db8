"""The chat template gives the model a prompt that is not the one it was trained on, or not the one that was sent."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenglass.diagnostics.compare.reference import ORIGINAL_FILES, OWN_ANSWERS, OWN_FILE, Basis
from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.why.causes import file_checks, prompt_flaws, tool_flaws
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, NotTested, RuledOut, Ruling, unblamed
from tokenglass.diagnostics.why.explanation import Verdict
from tokenglass.diagnostics.why.inquiry import Effect, Experiment, Inquiry
from tokenglass.diagnostics.why.subjects.model_file import ModelFile
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.trials import UNCHANGED, Change

_NAMES = {
    "model_file": "The file's chat template",
    "setup": "The chat template that replaces the file's",
    "server": "The server's chat template",
}
_USE_THE_FILES = "Use the file's own template: leave out --chat-template-file and --chat-template."
_TAKE_TOOLS = "Use a model, or a template, that takes tools."
_ADVICE = {"model_file": "Give a correct template with --chat-template-file.", "setup": _USE_THE_FILES}


@dataclass(frozen=True)
class _Flaw:
    summary: str
    suspect: bool  # it is in this very prompt, and can cause what the reply shows
    basis: Basis = OWN_FILE
    advice: str = ""
    is_the_requests: bool = False  # the template is sound, and the request asks what it cannot give


def test(inquiry: Inquiry) -> Ruling | None:
    """With a symptom, the reply is run again under a better template if there is one. Otherwise the flaws decide."""
    subject = inquiry.subject
    if subject.recording.request.settings.raw:
        return _test_raw(inquiry)
    original = _compare_with_original(inquiry)
    checks = _run_checks(inquiry)
    flaws = _flaws_in_the_prompt(inquiry) + _failed_checks(inquiry, checks) + _original_flaws(inquiry, original)
    suspects = [flaw for flaw in flaws if flaw.suspect]
    summaries = [flaw.summary for flaw in flaws]
    inquiry.log.explanation.steps += summaries

    experiment = _try_a_better_template(inquiry, original) if inquiry.symptom else None
    if experiment and experiment.effect is Effect.CURES:
        return _blamed_by_trial(inquiry, experiment, flaws)
    if experiment and experiment.effect is Effect.PERSISTS:
        return unblamed(experiment, summaries)
    if suspects:
        return _blamed_for_a_flaw(inquiry, suspects[0], flaws)
    if experiment:
        return unblamed(experiment, summaries)
    return _without_trial(inquiry, checks, summaries)


def _test_raw(inquiry: Inquiry) -> Ruling | None:
    """A chat model that is given a bare text may go astray. Without a symptom, that is what the user asked for."""
    file = inquiry.subject.file
    if not inquiry.symptom or isinstance(file, str) or not file.own_template:
        return None
    experiment = inquiry.test(
        Change("with the model's chat template", {"raw": False, "special": False, "template": None})
    )
    if experiment.effect is not Effect.CURES:
        return unblamed(experiment)
    summary = f"The prompt is not in the form that the model was trained on. {experiment.account}"
    return Blamed("prompt", summary, "Send it as a chat: leave out --raw.", "raw")


# Flaws


def _flaws_in_the_prompt(inquiry: Inquiry) -> list[_Flaw]:
    subject = inquiry.subject
    symptom = inquiry.symptom
    inquiry.log.doing("Reading the prompt")
    flaws = []
    lost = prompt_flaws.lost_message(subject)
    if lost:
        # A lost instruction explains an answer that ignores it, and no loop or gibberish.
        explains = not symptom or symptom.is_structural or "truncated_prompt" in symptom.kinds
        flaws.append(_Flaw(lost, suspect=explains))
    if isinstance(subject.file, ModelFile) and not subject.template.runs_here:  # or template.markers has tested this
        foreign = prompt_flaws.foreign_markers(subject, subject.file)
        if foreign:
            flaws.append(_Flaw(foreign, suspect=True))
    return flaws + _flaws_with_tools(inquiry)


def _flaws_with_tools(inquiry: Inquiry) -> list[_Flaw]:
    subject = inquiry.subject
    symptom = inquiry.symptom
    is_the_files = subject.template.owner == "model_file"
    unshown = tool_flaws.unshown(inquiry)
    if unshown:
        is_the_requests = unshown.status != "fail" and is_the_files
        return [
            _Flaw(unshown.summary, symptom.is_structural, OWN_ANSWERS, unshown.advice or _TAKE_TOOLS, is_the_requests)
        ]
    lost = prompt_flaws.lost_tools(subject)
    if lost:
        explains_no_call = not symptom and not subject.recording.calls
        return [_Flaw(lost, symptom.is_structural or explains_no_call, OWN_ANSWERS, _TAKE_TOOLS, is_the_files)]
    return []


def _run_checks(inquiry: Inquiry) -> list[Result]:
    """The doctor's checks, on the template that was used. A file's own does not count if another replaced it."""
    subject = inquiry.subject
    if isinstance(subject.file, str) or not subject.template.runs_here:
        return []
    inquiry.log.doing("Checking the template")
    ids = [check.id for check in table.selected("local", ["template"])]
    return [result for result in subject.file.examine(ids, subject.template.file) if result.id in ids]


def _failed_checks(inquiry: Inquiry, checks: list[Result]) -> list[_Flaw]:
    flaws = []
    for result in checks:
        if result.shows_a_fault and "setting" not in result.evidence:
            inquiry.log.explanation.evidence[result.id] = result.evidence
            flaws.append(_Flaw(result.summary, file_checks.can_explain(result, inquiry.symptom)))
    return flaws


def _compare_with_original(inquiry: Inquiry) -> Result | None:
    subject = inquiry.subject
    if isinstance(subject.file, str) or not subject.file.original or subject.template.owner != "model_file":
        return None
    results = subject.file.examine(["original.template"])
    return next((result for result in results if result.id == "original.template"), None)


def _original_flaws(inquiry: Inquiry, original: Result | None) -> list[_Flaw]:
    """A warning, as for whitespace, is blamed only by a trial."""
    if original is None or original.status not in ("warn", "fail"):
        return []
    suspect = original.status == "fail" and file_checks.can_explain(original, inquiry.symptom)
    return [_Flaw(original.summary, suspect, ORIGINAL_FILES, original.advice)]


# Trials


def _try_a_better_template(inquiry: Inquiry, original: Result | None) -> Experiment | None:
    """Run it with the file's template if another replaced that, or else with the original's if that differs."""
    subject = inquiry.subject
    if isinstance(subject.file, str) or subject.prompt(UNCHANGED) is None:
        return None
    if subject.template.owner != "model_file":
        change = Change("with the file's own template", {"template": None})
        return inquiry.test(change) if subject.file.own_template and subject.runner_for(change) else None
    if original is None or not original.evidence.get("changes_this_prompt"):
        return None
    with TemporaryDirectory() as folder:
        template = Path(folder) / "original.jinja"
        template.write_text(original.evidence["original_template"], encoding="utf-8")
        return inquiry.test(Change("with the original's template", {"template": str(template)}))


# Results


def _blamed_by_trial(inquiry: Inquiry, experiment: Experiment, flaws: list[_Flaw]) -> Blamed:
    owner = inquiry.subject.template.owner
    described = [f"{_NAMES[owner]} causes the {inquiry.symptom}.", *(flaw.summary for flaw in flaws[:1])]
    advice = "Give the original's template to --chat-template-file." if owner == "model_file" else _advice(inquiry)
    return Blamed(owner, " ".join([*described, experiment.account]), advice, "template", culprit="template")


def _blamed_for_a_flaw(inquiry: Inquiry, flaw: _Flaw, all_flaws: list[_Flaw]) -> Blamed:
    owner = inquiry.subject.template.owner
    verdict: Verdict = "prompt" if flaw.is_the_requests else owner
    consequence = f", which can cause the {inquiry.symptom}" if inquiry.symptom else ""
    summary = f"{_NAMES[owner]} gives the model a wrong prompt{consequence}. {flaw.summary}"
    advice = flaw.advice or _advice(inquiry)
    flaws = [other.summary for other in all_flaws if other is not flaw]
    return Blamed(verdict, summary, advice, "template", culprit="template", basis=flaw.basis, tried=False, flaws=flaws)


def _advice(inquiry: Inquiry) -> str:
    subject = inquiry.subject
    if isinstance(subject, ServerReply) and subject.template.owner == "server":
        return subject.endpoint.server.own_template_advice
    return _ADVICE[subject.template.owner]


def _without_trial(inquiry: Inquiry, checks: list[Result], flaws: list[str]) -> Ruling:
    subject = inquiry.subject
    crashed = [result for result in checks if "error" in result.evidence]
    if crashed:
        return NotTested(f"The engine failed in the check {crashed[0].id}.", flaws, went_wrong=True)
    if tool_flaws.checked(inquiry) and not checks and not flaws:
        return RuledOut("The request's tools and calls reach the model.")
    if subject.prompt(UNCHANGED) is None:
        return NotTested("The prompt cannot be seen from here.", flaws)
    if isinstance(subject.file, str):
        return NotTested("Only the model's file tells which form of prompt it was trained on.", flaws)
    if flaws:
        return RuledOut("Its flaws are not in this prompt, or cannot cause what the reply shows.", flaws=flaws)
    if checks:
        return RuledOut("No check of it fails, and no message is lost.")
    return RuledOut("No message is lost, and nothing shows that the prompt is in another model's form.")


CAUSE = Cause("template", "the template", test)
