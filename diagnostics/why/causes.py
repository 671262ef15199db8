"""The causes that are left once the runtime is known to be right: the file, the prompt, sampling, the model."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from tokenglass.configs import SPECS
from tokenglass.configs.schema import ADAPTING, adapted, context_stretch
from tokenglass.diagnostics.compare.divergence import expected_loss
from tokenglass.diagnostics.compare.reference import ORIGINAL, OWN_ANSWERS, Basis
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import STRUCTURAL
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.doctor.table import selected
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.case import Case
from tokenglass.diagnostics.why.structure import unshown
from tokenglass.engine import EngineError, Request
from tokenglass.engine.events import ENDED
from tokenglass.engine.worker.handles import jobs

_TOKENIZER = ("tokenizer.round_trip", "tokenizer.pre", "tokenizer.specials", "detokenizer")
FILE_CHECKS = ("file.metadata", "weights", *_TOKENIZER, "template", "quality")
_PROJECTOR = tuple(f"vision.{name}" for name in ("projector", "finite", "embeddings", "answers", "colours"))
_STATIC = tuple(f"original.{name}" for name in ("config", "tokenizer", "template", "special_tokens", "tensors"))
_RUNNING = ("original.layers", "original.logits")
_WITHOUT_ORIGINAL = Basis(
    "the CPU reference and the file alone", "a plausible but wrong value in the file, or a fault in every path"
)
_NOT_RUN = Basis("the CPU reference and the original's files", "a fault in every path of llama.cpp")
_PENALTIES = ("repeat_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier")
_CUTS = ("top_k", "top_p", "min_p", "typical", "top_n_sigma", "xtc_probability")
_KNOBS = ("temperature", "ignore_eos", "logit_bias", *_PENALTIES, *_CUTS, "reasoning_budget", "stop")
_SURPRISE = 2.0  # nats per token by which the draws may be less likely than the model's own would be
_LEAD, _LONGEST_TRIAL = 100, 500  # tokens that are sampled again before the fault, and in all


def symptom(recording: Recording) -> str | None:
    """What is wrong with a reply, in a few words."""
    if kinds := dict.fromkeys(finding.kind.replace("_", " ") for finding in recording.faults):
        return " and ".join(kinds)
    drawn = (token for token in recording.tokens if not token.forced and not token.masked)
    excess = [-t.logprob - t.entropy for t in drawn if t.logprob is not None and t.entropy is not None]
    # Fair draws have an excess of 0 and a spread of about 2 nats each, so a short reply needs a larger mean.
    if excess and sum(excess) / len(excess) > max(_SURPRISE, 9 / len(excess) ** 0.5):
        return "tokens that the model found very unlikely"
    return None


def _adaptation(case: Case, name: str, seen: str) -> bool:
    """An adapter is a file of the model's. An override is how the runtime was told to run it."""
    found, flag = case.explanation, SPECS[name].flags[0]
    found.flag = _flag(name, SPECS[name].default)
    if name == "lora":
        advice = f"Leave out {flag}, lower its scale, or check that it was trained on this model."
        return found.conclude("model_file", f"The adapter harms the model. {seen}", advice, name)
    return found.conclude("runtime", f"The setting {name} does not suit this model. {seen}", f"Leave out {flag}.", name)


def _examined(case: Case, names: Sequence[str], original: str | None = None) -> list[Result]:
    """The results up to the first failure, which is then the last."""
    results, ids = [], None if case.prompt.images else case.tokens[: case.last + 1]  # the original is given no image
    checks = examine(case.engine, case.reference, names, True, case.listen, original=original, ids=ids)
    for result in checks if names else ():
        if result.could_not_finish:
            raise EngineError(f"there is no verdict, because {result.id} could not finish: {result.evidence['error']}")
        if "error" in result.evidence:
            case.note(f"{result.id} could not finish, which proves nothing about the file: {result.summary}")
            continue
        results.append(result)
        if result.status == "fail":
            case.note(f"{result.id}: {result.summary}")
            break
    return results


def _convict(case: Case, results: list[Result]) -> bool:
    if not results or (result := results[-1]).status != "fail":
        return False
    found = case.explanation
    found.evidence[result.id], found.first_layer = result.evidence, result.evidence.get("first_layer")
    found.reference, found.blind_to = result.reference or "", result.blind_to or ""
    if setting := result.evidence.get("setting"):
        return _adaptation(case, setting, result.summary)
    if result.id.startswith("template") and case.settings.template:
        summary = f"The template file does not suit this model. {result.summary}"
        return found.conclude("prompt", summary, result.advice, "template")
    if result.id.startswith("vision"):
        summary = f"The projector is faulty, or llama.cpp runs it wrongly on every path. {result.summary}"
        return found.conclude("model_file", summary, result.advice, "mmproj")
    static = [each for each in results if each.id in ("original.config", "original.tensors") and each.status == "pass"]
    if result.id in _RUNNING and len(static) == 2 and not static[1].evidence["not_compared"]:
        found.first_position = result.evidence.get("first_position")
        summary = f"The file is the original's, and llama.cpp computes it wrongly on every path. {result.summary}"
        return found.conclude("runtime", summary, "Try another build of llama.cpp, and report it.")
    return found.conclude("model_file", f"The model file is faulty. {result.summary}", result.advice)


def suspects(case: Case) -> bool:
    """The quick checks of the file that a finding points at. They come before anything is run again."""
    kinds = {finding.kind for finding in case.recording.faults}
    cheap = selected("local", ["weights", "detokenizer", "tokenizer.specials"])
    names = [check.id for check in cheap if check.explains & kinds]
    case.doing("Checking what the finding points at")
    return _convict(case, _examined(case, names))


def model_file(case: Case) -> bool:
    """Checks that name a key or a tensor come first. Those of behaviour are for when the original has not been run."""
    found, behaviour = case.explanation, [name for name in FILE_CHECKS if name == "quality"]
    case.doing("Checking the model file")
    if _convict(case, own := _examined(case, [name for name in FILE_CHECKS if name not in behaviour])):
        return True
    if case.prompt.images:
        case.doing("Checking the projector")
        if _convict(case, seeing := _examined(case, _PROJECTOR)):
            return True
        own += seeing
    found.reference, found.blind_to = _WITHOUT_ORIGINAL
    if case.original:
        case.doing("Comparing with the original")
        unused = ["original.template"] * bool(case.settings.template or case.settings.raw)
        names = [name for name in (*_STATIC, *_RUNNING) if name not in unused]
        if _convict(case, results := _examined(case, names, case.original)):
            return True
        for result in results:
            case.note(f"{result.id}: {result.summary}")
        ran = results[-1].id == _RUNNING[-1] and results[-1].status == "pass"
        found.reference, found.blind_to = ORIGINAL if ran else _NOT_RUN
        if case.prompt.images:
            found.blind_to += ", or the projector and this reply's own tokens"
        elif ran and (compared := len(case.tokens[: case.last + 1])) > results[-1].evidence["last_position"] + 1:
            found.blind_to += f", or the last {compared - results[-1].evidence['last_position'] - 1} tokens"
        behaviour = [] if ran and not case.settings.lora else behaviour
    case.doing("Checking how the model behaves")
    if _convict(case, more := _examined(case, behaviour)):
        return True
    case.note(f"The file passes {sum(each.status == 'pass' for each in own + more)} checks that need no original.")
    return False


def _again(case: Case, label: str, values: dict[str, Any], *, rebuild: bool = False) -> bool:
    """Whether a new reply with these settings is clean. It keeps the old one's start if the fault came late."""
    case.doing(f"Generating again with {label}")
    recording = case.recording
    sound = max(0, recording.token_at(recording.faults[0].start) - _LEAD) if recording.faults else 0
    prefix = case.prompt.prefix_ids + (recording.ids or [])[:sound]
    whole = any(finding.kind in STRUCTURAL for finding in recording.faults)  # those show only at a reply's end
    length = min(_LONGEST_TRIAL, max(32, len(recording.tokens) - sound) + _LEAD * whole)
    settings = case.settings.changed({"seed": case.prompt.seed, "max_tokens": length, "trace": False, **values})
    ids = None if rebuild else case.tokens[: len(case.prompt_ids) + sound]
    request = Request(recording.request.messages, settings, prefix_ids=prefix, prompt_ids=ids)
    seen = symptom(reply := record(case.engine, Recording(request=request), case.listen))
    if whole and not seen and reply.finish_reason not in ENDED and (settings.tools or settings.json_schema):
        seen = "unfinished"
    case.note(f"Generated again with {label}: {seen or 'clean'}.")
    return seen is None


def template(case: Case) -> bool:
    """Whether the model was shown the tools, the calls and the results of this request."""
    case.doing("Checking the template's tools")
    if not (result := unshown(Client(case.engine, case.reference), case.recording, case.note)):
        return False
    found, own = case.explanation, result.status == "fail" and not case.settings.template
    found.reference, found.blind_to = OWN_ANSWERS
    found.evidence[result.id] = result.evidence
    summary = f"The {symptom(case.recording)} comes from the chat template. {result.summary}"
    return found.conclude("model_file" if own else "prompt", summary, result.advice, "template")


def prompt(case: Case) -> bool:
    found, settings = case.explanation, case.settings
    kinds = {finding.kind for finding in case.recording.faults} - {*STRUCTURAL}
    messages = case.recording.request.with_system()
    system = list(takewhile(lambda message: message.role == "system", messages))
    for message in system + messages[len(system) + case.prompt.dropped :]:
        if shared := [finding for finding in scan_text(message.content) if finding.kind in kinds]:
            summary = f"The model follows its prompt: a {message.role} message has the same fault. {shared[0].message}"
            return found.conclude("prompt", summary, "Edit that message, or start a new conversation.")
    header = case.engine.call(jobs.header, settings)
    if len(case.tokens) > header.get("context_length", len(case.tokens)) * max(1, context_stretch(settings)):
        summary = f"The conversation runs past the {header.get('context_length')} tokens that the model was trained on."
        return found.conclude("prompt", summary, "Lower -c, so that old turns leave the context.", "context")
    if (settings.raw or settings.template) and "tokenizer.chat_template" in header.metadata:
        name = "raw" if settings.raw else "template"
        if _again(case, "the model's own template", {"raw": False, "template": None}, rebuild=True):
            summary = "The prompt is not in the form that the model was trained on; with its own template it is fine."
            return found.conclude("prompt", summary, f"Leave out {SPECS[name].flags[0]}.", name)
    return False


def sampling(case: Case) -> bool:
    """A setting is blamed only if changing it does better than changing the seed alone."""
    found, settings, seen = case.explanation, case.settings, symptom(case.recording)
    seeds = [((case.prompt.seed or 0) + step) % 2**31 for step in (1, 2)]

    def again(label: str, values: dict[str, Any]) -> bool:
        return _again(case, label, values, rebuild="override_kv" in values)  # which can change the tokenizer

    def clean(label: str, values: dict[str, Any]) -> int:
        if settings.changed(values).temperature == 0:  # the seed makes no difference
            return len(seeds) * again(label, values) if values else 0
        return sum(again(f"{label}, seed {seed}", {**values, "seed": seed}) for seed in seeds)

    if (control := clean("the same settings", {})) == len(seeds):
        summary = f"An unlucky draw gave the {seen}: other seeds are clean."
        return found.conclude("sampling", summary, "Regenerate.", "seed")
    unusual = {name: SPECS[name].default for name in _KNOBS if getattr(settings, name) != SPECS[name].default}
    trials = []
    for group in ({name: SPECS[name].default for name in adapted(settings)}, unusual):
        single = [(name, _flag(name, value), {name: value}) for name, value in group.items()]
        trials += single + ([(single[0][0], " ".join(flag for _, flag, _ in single), group)] if single[1:] else [])
    if expected_loss(settings):
        trials.append(("cache", "-ctk f16 -ctv f16", {"cache_type_k": "f16", "cache_type_v": "f16"}))
    best, most = None, control
    for trial in trials:
        if most < len(seeds) and (count := clean(*trial[1:])) > most:
            best, most = trial, count
    if best is None:
        return False
    name, found.flag, values = best
    if name == "cache":
        summary = f"The quantised cache loses no more than expected, but with an f16 one the {seen} does not come."
        culprit = "cache_type_v" if settings.cache_type_k == "f16" else "cache_type_k"
        return found.conclude("runtime", summary, f"Use {found.flag}.", culprit)
    if name in ADAPTING:
        return _adaptation(case, name, f"Without {' and '.join(values)}, the {seen} does not come.")
    listed = ", ".join(f"{each} is {_spelt(getattr(settings, each))}" for each in values)
    return found.conclude("sampling", f"The sampling settings cause the {seen}: {listed}.", _advice(values), name)


def _advice(values: dict[str, Any]) -> str:
    """How to give settings these values: by leaving out the flags of those that are unset, and giving the others."""
    unset = [name for name, value in values.items() if value in (None, ())]
    given = [SPECS[name].as_flag(value) for name, value in values.items() if name not in unset]
    sentences = []
    if unset:
        sentences.append(f"Leave out {' and '.join(SPECS[name].flags[0] for name in unset)}.")
    if given:
        sentences.append(f"Use {' '.join(given)}.")
    return " ".join(sentences)


def _spelt(value: object) -> object:
    return " ".join(value) if isinstance(value, tuple) else value


def _flag(name: str, value: object) -> str:
    return f"no {SPECS[name].flags[0]}" if value in (None, ()) else SPECS[name].as_flag(value)
