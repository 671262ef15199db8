"""Going beyond a log, with what is on this machine: the model's file, and the names of the models that there are."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from tokenglass.configs import one_line, size
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.repair.offer import offer_for_model, offer_with_original
from tokenglass.diagnostics.why.start import memory
from tokenglass.diagnostics.why.start.diagnosis import Diagnosis
from tokenglass.diagnostics.why.start.handles import jobs as start_jobs
from tokenglass.diagnostics.why.start.log_parser import Facts, Failure
from tokenglass.diagnostics.why.start.rules import Runtime, table
from tokenglass.engine import Crashed, Engine, InputError, Listener, Settings
from tokenglass.engine.errors import DamagedFile, NoRuntime
from tokenglass.engine.events import Progress
from tokenglass.engine.models.gguf.header import Header, read_header
from tokenglass.engine.models.sources import ollama, stores
from tokenglass.engine.shortage import Shortage
from tokenglass.engine.system.machine import environment
from tokenglass.engine.worker.handles import inspection, jobs

_OF_THE_FILE = (None, "model_file", "unsupported", "projector", "crash")  # the causes that the file can bear on
_MOST_NAMES = 12
_TOO_NEW = "The file is newer than that build or made for another, unless the server was given an --override-kv."
GET_THE_WHOLE_FILE = "Get the whole GGUF, and compare its checksum with the source's."


def _local_path(name: str | None) -> Path | None:
    """A network path is not followed, since a log may come from anyone."""
    if not name or name.startswith(("\\\\", "//")):
        return None
    return Path(os.path.expanduser(name))


def find_file(name: str | None) -> Path | None:
    path = _local_path(name)
    return path if path and os.path.isfile(path) else None


def _find_folder(name: str | None) -> Path | None:
    path = _local_path(name)
    return path if path and os.path.isdir(path) else None


def check_folder(diagnosis: Diagnosis, facts: Facts) -> Path | None:
    """The folder that was given as the model, if one was. llama.cpp opens it, and then finds it empty."""
    folder = _find_folder(facts.get("model"))
    if diagnosis.cause != "model_file" or not folder or (folder / "config.json").exists():
        return None
    diagnosis.becomes("model_name", f"{folder} is a folder.", "Name the GGUF file itself.")
    return folder


def check_file(diagnosis: Diagnosis, path: Path, failure: Failure | None, runtime: Runtime, listener: Listener) -> None:
    """Let the file correct the log: it may be cut short, no model, or sound and newer than the build."""
    if diagnosis.cause not in _OF_THE_FILE or diagnosis.unusual_verdict:
        return
    listener(Progress("Checking the model file"))
    try:
        header = read_header(path)
    except DamagedFile as error:
        if diagnosis.cause == "unsupported":  # a fork's file can look damaged from here
            diagnosis.flaws.append(f"{error}.")
        else:
            diagnosis.becomes("model_file", f"{error}.", GET_THE_WHOLE_FILE)
        return
    except InputError as error:
        diagnosis.steps.append(f"{error}.")
        return
    if header.is_projector:
        rule = table().rule("projector as the model")
        diagnosis.becomes("projector", rule.says, rule.advice.format_map(runtime.spelling))
    elif header.is_adapter:
        summary = "The file that was given as the model is a LoRA adapter."
        diagnosis.becomes("flag", summary, "Give the model that it was trained on as the model, and this as --lora.")
    elif diagnosis.cause != "projector":
        with Engine() as engine:
            _try_in_this_build(diagnosis, engine, header, failure, runtime)


def _try_in_this_build(
    diagnosis: Diagnosis, engine: Engine, header: Header, failure: Failure | None, runtime: Runtime
) -> None:
    settings = Settings(model=str(header.path.absolute()), model_defaults=False)
    this_build = f"Tokenglass's own llama.cpp (llama-cpp-python {environment()['llama-cpp-python']})"
    whole = f"{header.path.name} is whole: {header.architecture}, {header.quantisation}, {size(header.size)}."
    try:
        refusal = engine.call(start_jobs.refusal, settings)
    except (Crashed, InputError) as error:
        refusal = str(error)
    except NoRuntime as error:
        diagnosis.steps.append(f"{whole} It could not be tried, because {error}")
        return
    may_be_too_new = bool(failure and failure.rule.may_be_too_new)

    if refusal:
        diagnosis.steps.append(f"{whole} {this_build} refuses it{' too' if failure else ''}: {refusal}.")
        results = list(examine(engine, settings, ["file.metadata"], quick=True))
        if results[0].shows_a_fault:
            diagnosis.becomes("model_file", results[0].summary, results[0].advice)
            diagnosis.fix = offer_for_model(engine, settings, results, original=None)
        elif failure and failure.rule.mendable:
            diagnosis.fix = offer_with_original(header.path, engine.call(jobs.source, settings))
    elif diagnosis.cause == "unsupported" or may_be_too_new:
        lead = _TOO_NEW if may_be_too_new else diagnosis.summary
        advice = f"{runtime.spelling['update']}." if may_be_too_new else diagnosis.advice
        diagnosis.becomes("unsupported", lead, advice)
        diagnosis.ruled_out["model_file"] = f"{whole} {this_build} loads it."
    elif diagnosis.cause == "model_file" and failure and failure.rule.mendable:
        diagnosis.fix = offer_with_original(header.path, engine.call(jobs.source, settings))
    elif diagnosis.cause == "model_file":
        diagnosis.flaws.append(f"{whole} {this_build} loads it, so the log is of another file, or of an earlier copy.")
    else:
        diagnosis.steps.append(f"{whole} {this_build} loads it. Its weights were not read: `tokenglass doctor` does.")


def _estimate(path: Path, settings: Settings, context: int, listener: Listener) -> Shortage | None:
    """What the file lacks on this machine, by Tokenglass's own estimate. None if it fits, or cannot be estimated."""
    listener(Progress("Estimating what would fit"))
    settings = settings.changed(model=str(path.absolute()), model_defaults=False)
    try:
        with Engine() as engine:
            return engine.call(inspection.shortage_on_cpu, settings, context)
    except (Crashed, InputError, NoRuntime):
        return None


def add_estimate(
    diagnosis: Diagnosis, path: Path, facts: Facts, runtime: Runtime, settings: Settings, listener: Listener
) -> None:
    """Say what would fit in the host's memory, where the log lacks the figures for that."""
    context = memory.context_in(facts)
    if diagnosis.cause != "memory" or not context or not memory.needs_an_estimate(facts):
        return
    shortage = _estimate(path, settings, context, listener)
    if not shortage:
        return
    diagnosis.steps.append(f"By Tokenglass's own estimate for this machine, {shortage}.")
    fitting = [remedy.settings["context"] for remedy in shortage.remedies if "context" in remedy.settings]
    if fitting:
        trained = read_header(path).get("context_length", fitting[0])
        diagnosis.remedies = [{"context": min(fitting[0], trained)}]
        diagnosis.advice = f"Lower {runtime.spelling['context']} from {context} to about {fitting[0]} or less."
    elif not shortage.remedies:
        diagnosis.advice = f"Its weights alone take {size(shortage.weights)}, so use a smaller model or quantisation."


def add_installed(
    diagnosis: Diagnosis,
    facts: Facts,
    runtime: Runtime,
    served: Sequence[str] | None = None,
    folder: Path | None = None,
) -> None:
    """For an unknown name, list the models that there are. `served` is the server's own list, if it was asked.

    `folder` is one more to look in.
    """
    if diagnosis.cause != "model_name":
        return
    wanted = facts.get("missing", "")
    if served is not None:
        place = "The server has"
        names = list(served)
    elif facts.get("blobs") == "0":
        place = "When the server started, it had"
        names = []
    elif runtime.has_own_store:
        place = f"{runtime.name}'s store on this machine has"
        names = sorted(ollama.manifests(_find_folder(facts.get("store"))))
    else:
        place = "The usual folders on this machine have"
        folders = filter(None, [folder, _find_folder(os.path.dirname(wanted)), Path()])
        nearby = [model for each_folder in folders for model in stores.in_folder(each_folder)]
        names = list(dict.fromkeys(str(model.path) for model in [*nearby, *stores.installed()]))
    nearest = difflib.get_close_matches(wanted, names, n=_MOST_NAMES, cutoff=0) if wanted else names
    listing = ", ".join(nearest[:_MOST_NAMES]) or "no model at all"
    more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    diagnosis.advice += f" {place} {one_line(listing)}{more}."
    diagnosis.evidence["installed"] = names
