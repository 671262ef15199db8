"""The causes that are left once the runtime is known to be right: the file, the prompt, sampling, the model."""

from typing import Any

from tokenglass.configs.schema import SPECS
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.case import Case
from tokenglass.engine import Request

_FILE_CHECKS = ("file.metadata", "weights", "tokenizer.round_trip", "detokenizer", "template", "quality")
_KNOBS = (
    *("temperature", "ignore_eos", "repeat_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier"),
    *("top_k", "top_p", "min_p"),
)
_SURPRISE = 2.0  # nats per token by which the draws may be less likely than the model's own would be
_LONGEST_TRIAL = 400


def symptom(recording: Recording) -> str | None:
    """What is wrong with a reply, in a few words."""
    if kinds := dict.fromkeys(finding.kind.replace("_", " ") for finding in recording.faults):
        return " and ".join(kinds)
    excess = [-t.logprob - t.entropy for t in recording.tokens if t.logprob is not None and t.entropy is not None]
    # Fair draws have an excess of 0 and a spread of about 2 nats each, so a short reply needs a larger mean.
    if excess and sum(excess) / len(excess) > max(_SURPRISE, 9 / len(excess) ** 0.5):
        return "tokens that the model found very unlikely"
    return None


def model_file(case: Case) -> bool:
    case.doing("Checking the model file")
    found = case.explanation
    results = list(examine(case.engine, case.reference, _FILE_CHECKS, True, case.listen))
    for result in results:
        if result.status == "fail":
            case.note(f"{result.id}: {result.summary}")
            found.evidence[result.id] = result.evidence
            if result.id.startswith("template") and case.settings.template:
                summary = f"The template file does not suit this model. {result.summary}"
                return found.conclude("prompt", summary, result.advice, "template")
            return found.conclude("model_file", f"The model file is faulty. {result.summary}", result.advice)
    case.note(f"The file passes {sum(each.status == 'pass' for each in results)} checks of its weights and vocabulary.")
    return False


def _again(case: Case, label: str, values: dict[str, Any], *, rebuild: bool = False) -> bool:
    """Whether a new reply with these settings is clean. It runs somewhat past the point where the old one failed."""
    case.doing(f"Generating again with {label}")
    recording = case.recording
    length = min(_LONGEST_TRIAL, max(32, len(recording.tokens)))
    settings = case.settings.changed({"seed": case.prompt.seed, "max_tokens": length, "trace": False, **values})
    request = Request(recording.request.messages, settings, prompt_ids=None if rebuild else case.prompt_ids)
    seen = symptom(record(case.engine, Recording(request=request), case.listen))
    case.note(f"Generated again with {label}: {seen or 'clean'}.")
    return seen is None


def prompt(case: Case) -> bool:
    found, settings = case.explanation, case.settings
    kinds = {finding.kind for finding in case.recording.faults}
    for message in case.recording.request.with_system()[case.prompt.dropped :]:
        if shared := [finding for finding in scan_text(message.content) if finding.kind in kinds]:
            summary = f"The model follows its prompt: a {message.role} message has the same fault. {shared[0].message}"
            return found.conclude("prompt", summary, "Edit that message, or start a new conversation.")
    header = case.engine.call("tokenglass.engine.jobs:header", settings)
    if len(case.tokens) > header.get("context_length", len(case.tokens)):
        summary = f"The conversation runs past the {header.get('context_length')} tokens that the model was trained on."
        return found.conclude("prompt", summary, "Lower -c, so that old turns leave the context.", "context")
    if (settings.raw or settings.template) and "tokenizer.chat_template" in header.metadata:
        name = "raw" if settings.raw else "template"
        if _again(case, "the model's own template", {"raw": False, "template": None}, rebuild=True):
            summary = "The prompt is not in the form that the model was trained on; with its own template it is fine."
            return found.conclude("prompt", summary, f"Leave out {SPECS[name].flags[0]}.", name)
    return False


def sampling(case: Case) -> bool:
    found, seen = case.explanation, symptom(case.recording)
    unusual = {name: SPECS[name].default for name in _KNOBS if getattr(case.settings, name) != SPECS[name].default}
    seeds = [((case.prompt.seed or 0) + step) % 2**31 for step in (1, 2)]
    for name, value in unusual.items():
        flag = f"--no-{SPECS[name].flags[0][2:]}" if value is False else f"{SPECS[name].flags[0]} {value}"
        if any(_again(case, f"{flag}, seed {seed}", {name: value, "seed": seed}) for seed in seeds):
            found.flag = flag
            summary = f"The sampling settings cause the {seen}: {name} is {getattr(case.settings, name)}."
            return found.conclude("sampling", summary, f"Use {flag}.", name)
    if len(unusual) == 1:
        return False  # the defaults have just been tried
    if not all(_again(case, f"the default sampling, seed {seed}", {**unusual, "seed": seed}) for seed in seeds):
        return False
    if unusual:
        found.flag = "--preset balanced"
        summary = f"The sampling settings together cause the {seen}: {', '.join(unusual)}."
        return found.conclude("sampling", summary, "Use the default sampling.", next(iter(unusual)))
    return found.conclude("sampling", f"An unlucky draw gave the {seen}: other seeds are clean.", "Regenerate.", "seed")
