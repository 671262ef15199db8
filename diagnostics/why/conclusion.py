"""The verdict and its words, built from the results of the causes and from nothing else."""

from tokenglass.diagnostics.why.causes import computation, model_file, sampler, template
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, NotTested, Result, RuledOut
from tokenglass.diagnostics.why.explanation import Explanation
from tokenglass.diagnostics.why.subjects.subject import Subject
from tokenglass.engine import structured

Results = dict[Cause, Result]

# A call, reasoning or JSON can be laid on the model without these, since a reply in parts cannot be scored.
_NOT_NEEDED_FOR_STRUCTURE = (computation.CAUSE, model_file.CAUSE)
_OF_EVERY_REPLY = (computation.CAUSE, template.CAUSE, model_file.CAUSE)
_FOUND_FIRST = "Another cause was found first."


def conclude(subject: Subject, results: Results) -> None:
    """Fill in the subject's explanation."""
    explanation = subject.log.explanation
    explanation.symptom = list(subject.symptom.kinds)
    cause = _cause_to_blame(results)
    _list_results(subject, results, cause)
    blamed = results[cause] if cause else None
    if cause and isinstance(blamed, Blamed):
        _blame(subject, cause, blamed)
    elif subject.symptom:
        _conclude_unexplained(subject, results)
    else:
        _conclude_without_symptom(subject, results)

    bases = [result.basis for result in results.values() if isinstance(result, RuledOut) and result.basis]
    if isinstance(blamed, Blamed) and blamed.basis:
        bases.append(blamed.basis)
    explanation.reference, explanation.blind_to = bases[-1] if bases else subject.basis
    explanation.headline = _headline(explanation)


def _cause_to_blame(results: Results) -> Cause | None:
    """The first that the fault was seen to go with; or failing that, the first with a flaw that can cause it."""
    blamed = {cause: result for cause, result in results.items() if isinstance(result, Blamed)}
    tried = [cause for cause, result in blamed.items() if result.tried]
    return next(iter(tried or blamed), None)


def _list_results(subject: Subject, results: Results, blamed_cause: Cause | None) -> None:
    explanation = subject.log.explanation
    for cause, result in results.items():
        if cause is blamed_cause:
            explanation.flaws += [flaw for flaw in result.flaws if flaw not in _words_of(result)]
            continue
        explanation.flaws += result.flaws
        if isinstance(result, RuledOut):
            explanation.ruled_out.append(cause.name)
            explanation.reasons[cause.name] = result.reason
        elif isinstance(result, NotTested):
            _add_not_tested(explanation, cause, result.reason)
        elif result.tried:
            explanation.flaws.append(f"There is a second cause. {result.summary}")
        else:
            _add_not_tested(explanation, cause, "It could not be taken away for a trial, and another cause was.")
    usual = (*_OF_EVERY_REPLY, sampler.CAUSE) if subject.symptom else _OF_EVERY_REPLY
    ended_early = model_file.CAUSE not in results
    for cause in usual:
        if ended_early and cause not in results:
            _add_not_tested(explanation, cause, _FOUND_FIRST)
    explanation.flaws[:] = dict.fromkeys(explanation.flaws)


def _words_of(result: Result) -> str:
    return result.summary if isinstance(result, Blamed) else result.reason


def _add_not_tested(explanation: Explanation, cause: Cause, reason: str) -> None:
    explanation.not_tested.append(cause.name)
    explanation.reasons[cause.name] = reason


def _blame(subject: Subject, cause: Cause, blamed: Blamed) -> None:
    explanation = subject.log.explanation
    explanation.verdict = blamed.verdict
    explanation.cause = cause.name
    explanation.summary = blamed.summary
    explanation.advice = blamed.advice
    explanation.setting = blamed.setting
    explanation.flag = blamed.flag
    if subject.symptom.is_structural or blamed.culprit == "template":
        explanation.culprit = blamed.culprit


def _conclude_unexplained(subject: Subject, results: Results) -> None:
    """The fault is the model's own only if every other cause was ruled out."""
    explanation = subject.log.explanation
    symptom = subject.symptom
    still_open = {cause: result for cause, result in results.items() if isinstance(result, NotTested)}
    if symptom.is_structural:
        still_open = {cause: result for cause, result in still_open.items() if cause not in _NOT_NEEDED_FOR_STRUCTURE}
    if still_open:
        explanation.verdict = "inconclusive"
        explanation.summary = (
            f"Nothing decides what causes the {symptom}. It could be {_nouns(list(still_open), 'or')}."
        )
        explanation.advice = _what_would_decide(subject, still_open)
        return
    ruled_out = [cause for cause, result in results.items() if isinstance(result, RuledOut)]
    explanation.verdict = "model"
    explanation.cause = "model"
    explanation.summary = f"The {symptom} is the model's own: it does not come from {_nouns(ruled_out, 'or')}."
    explanation.advice = "Rephrase the prompt, or use a larger model."
    if symptom.is_structural:
        explanation.culprit = "model"
        if structured.offered(subject.recording.request.settings):
            explanation.advice += " --tool-choice required holds it to the format."


def _what_would_decide(subject: Subject, still_open: dict[Cause, NotTested]) -> str:
    if subject.recording.remote and not subject.repeats():
        return (
            "Ask again while the server shows the fault, and see its log. `doctor --url` tests it with other prompts."
        )
    if isinstance(subject.file, str):
        return subject.file
    return f"{next(iter(still_open.values())).reason} `tokenglass doctor` tests with prompts of its own."


def _conclude_without_symptom(subject: Subject, results: Results) -> None:
    explanation = subject.log.explanation
    recording = subject.recording
    failed_tests = [result for result in results.values() if isinstance(result, NotTested) and result.went_wrong]
    explanation.verdict = "inconclusive"
    if failed_tests:
        explanation.summary = f"No detector finds a fault, but a test went wrong. {failed_tests[0].reason}"
        explanation.advice = "Run `tokenglass doctor` on the model's file."
    elif recording.cut_short:
        explanation.summary = "The trace shows no fault, but it ends before the reply did."
        explanation.advice = "Ask again. A kill, a full disk or --trace-limit-mb can cut a trace."
    elif recording.error:
        explanation.summary = f"What the model wrote shows no fault, but the reply ended early: {recording.error}."
        explanation.advice = "Ask again. If it ends in the same way, look outside the model."
    else:
        explanation.verdict = "healthy"
        explanation.summary = _healthy_summary(subject, results)
        explanation.advice = "This does not say that the reply is true or useful."


def _healthy_summary(subject: Subject, results: Results) -> str:
    ruled_out = [cause for cause, result in results.items() if isinstance(result, RuledOut)]
    not_tested = [cause for cause, result in results.items() if isinstance(result, NotTested)]
    sentences = ["No detector finds a fault in the reply."]
    if ruled_out:
        sentences.append(f"Nothing in {_nouns(ruled_out, 'or')} made it wrong.")
    if not_tested:
        sentences.append(f"It was not possible to test {_nouns(not_tested, 'or')}.")
    if subject.recording.unchecked:
        sentences.append("Not all of it could be checked: see the last steps.")
    return " ".join(sentences)


def _headline(explanation: Explanation) -> str:
    if explanation.verdict != "healthy":
        return explanation.verdict.replace("_", " ")
    return "computed correctly" if computation.CAUSE.name in explanation.ruled_out else "no fault found"


def _nouns(causes: list[Cause], conjunction: str) -> str:
    *others, last = [cause.noun for cause in causes]
    return f"{', '.join(others)} {conjunction} {last}" if others else last
