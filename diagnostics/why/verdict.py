"""The order in which causes are ruled out."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from tokenglass.diagnostics.detectors.findings import STRUCTURAL
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.writer import keep_verdict
from tokenglass.diagnostics.why import causes, guesses
from tokenglass.diagnostics.why.case import Case
from tokenglass.diagnostics.why.explanation import Culprit, Explanation
from tokenglass.diagnostics.why.reproducing import command
from tokenglass.diagnostics.why.runtime import Runtime
from tokenglass.engine import Backend, InputError, Listener, Request, ignore
from tokenglass.engine.system.machine import environment
from tokenglass.engine.worker.handles import jobs

if TYPE_CHECKING:
    from tokenglass.engine.remote.launch import LaunchedServer

_CULPRITS: dict[str, Culprit] = {"sampling": "sampler", "model": "model"}


def explain(
    engine: Backend,
    recording: Recording,
    listener: Listener = ignore,
    model: str | None = None,
    original: str | None = None,
    launched: "LaunchedServer | None" = None,
) -> Explanation:
    """The verdict is also kept with the recording and in its trace.

    `model` is where the recorded model is now, or a server's file. `original` is the checkpoint that it came from.
    """
    if recording.failure == "internal":
        raise InputError(f"that reply gives no verdict, because it ended with: {recording.error}")
    if recording.remote and engine.remote:
        from tokenglass.diagnostics.why import served

        found = served.explain(engine, recording, listener, model, launched)
    else:
        found = _explain_local(Case(engine, recording, listener, model, original))
    if recording.cut_short and found.verdict == "healthy":
        summary = "The trace shows no fault, but it ends before the reply did."
        found.conclude("inconclusive", summary, "Ask again. A kill, a full disk or --trace-limit-mb can cut a trace.")
    found.headline = found.verdict.replace("_", " ")
    if found.verdict == "healthy":
        found.headline = "no fault found" if recording.remote else "computed correctly"
    found.steps += recording.unchecked
    if recording.unchecked and found.verdict == "healthy":
        found.summary += " Not all of it could be checked: see the last steps."
    found.environment |= {
        f"{name} (the client's)" if recording.remote else name: fact for name, fact in environment().items()
    }
    if not keep_verdict(recording, asdict(found)) and recording.trace:
        found.steps.append("The verdict could not be kept: the trace is cut short, gone or read-only.")
    return found


def _explain_local(case: Case) -> Explanation:
    structural = any(finding.kind in STRUCTURAL for finding in case.recording.faults)
    found = _local(case, structural)
    found.reproduce = command(case.recording)
    found.environment["model sha256"] = case.engine.call(jobs.checksum, case.settings, listener=case.listen)
    if found.verdict == "healthy":
        request = Request([], case.settings, prompt_ids=case.prompt_ids)
        local = guesses.LocalModel(case.engine, request)
        found.guesses = guesses.examine(case.recording, case.listen, local=local, original=case.original)
    if structural:
        templated = found.setting == "template" or any(name.startswith("template") for name in found.evidence)
        found.culprit = "template" if templated else _CULPRITS.get(found.verdict)
    return found


def _runtime(case: Case) -> bool:
    return Runtime(case).is_at_fault()


def _local(case: Case, structural: bool) -> Explanation:
    recording = case.recording
    found, seen = case.explanation, causes.symptom(recording)
    case.note(f"The reply shows {seen}." if seen else "No detector finds a fault in the reply.")
    if recording.error and not case.crashed:
        case.note(f"It ended early, which says nothing about how it was computed: {recording.error}.")
    if case.prompt.dropped:
        case.note(f"The model did not see the {case.prompt.dropped} oldest messages, which no longer fit.")
    stages = 3 if seen else 2
    for number, is_at_fault in ((1, causes.suspects), (1, _runtime), (2, causes.model_file)):
        case.stage = f"[{number}/{stages}]"
        if is_at_fault(case):
            return found
    case.stage = "[3/3]"
    if not seen:
        summary = "The runtime agrees with its reference, the file passes its checks, and no detector fires."
        found.conclude("healthy", summary, "This does not say that the reply is true or useful.")
    elif not ((structural and causes.template(case)) or causes.prompt(case) or causes.sampling(case)):
        summary = f"The {seen} is the model's own: runtime and file pass, and default sampling does no better."
        loops = any(finding.kind == "repetition" for finding in recording.faults)
        advice = "Rephrase the prompt or use a larger model." + " --dry-multiplier 0.8 discourages loops." * loops
        advice += " --tool-choice required holds it to the format." * (structural and bool(case.settings.tools))
        found.conclude("model", summary, advice)
    return found
