"""The order in which causes are ruled out."""

from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import causes
from tokenglass.diagnostics.why.case import Case
from tokenglass.diagnostics.why.explanation import Explanation
from tokenglass.diagnostics.why.runtime import Runtime
from tokenglass.engine import Backend, Listener, ignore


def explain(
    engine: Backend,
    recording: Recording,
    listener: Listener = ignore,
    model: str | None = None,
    original: str | None = None,
) -> Explanation:
    """`model` is where the recorded model is now, if it has moved. `original` is the checkpoint that it came from."""
    case = Case(engine, recording, listener, model, original)
    found, seen = case.explanation, causes.symptom(recording)
    case.note(f"The reply shows {seen}." if seen else "No detector finds a fault in the reply.")
    if recording.error and not case.crashed:
        case.note(f"It ended early, which says nothing about how it was computed: {recording.error}.")
    if case.prompt.dropped:
        case.note(f"The model did not see the {case.prompt.dropped} oldest messages, which no longer fit.")
    if Runtime(case).is_at_fault() or causes.model_file(case):
        return found
    if not seen:
        summary = "The runtime agrees with its reference, the file passes its checks, and no detector fires."
        found.conclude("healthy", summary, "This does not say that the reply is true or useful.")
    elif not (causes.prompt(case) or causes.sampling(case)):
        summary = f"The {seen} is the model's own: runtime and file pass, and default sampling does no better."
        loops = any(finding.kind == "repetition" for finding in recording.faults)
        advice = "Rephrase the prompt or use a larger model." + " --dry-multiplier 0.8 discourages loops." * loops
        found.conclude("model", summary, advice)
    return found
