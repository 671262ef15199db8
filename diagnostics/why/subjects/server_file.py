"""A server's model file, run here on the CPU with the server's set-up. It is the reference for that server."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.schema import ADAPTING
from tokenglass.diagnostics.compare.divergence import REFERENCE
from tokenglass.diagnostics.doctor.endpoint.handles import teacher_forcing
from tokenglass.diagnostics.doctor.endpoint.reference import IMPLAUSIBLE_GAP
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects.local_trial import generate, messages_of_trial, seed_of
from tokenglass.diagnostics.why.subjects.model_file import ModelFile
from tokenglass.diagnostics.why.subjects.subject import Runner, TemplateInUse
from tokenglass.diagnostics.why.symptom import Symptom
from tokenglass.diagnostics.why.trials import UNCHANGED, Change
from tokenglass.engine import Backend, Message, Request
from tokenglass.engine.remote.setup import ServerSetup
from tokenglass.engine.worker.handles import jobs

_SAME_SIZE = 0.02  # the share by which two counts of one model's weights may differ
_ASKING_FOR_A_TEMPLATE = ("template", "raw")


def open_file(engine: Backend, model: str, setup: ServerSetup, log: Log) -> ModelFile:
    """Load a server's file with its adapters and overrides. Raises InputError if that cannot be done here."""
    for adapter in setup.adapters or []:
        if adapter.file is None:
            raise InputError(f"its adapter {adapter.name} is not on this machine")
    adapters = [f"{adapter.file}:{adapter.scale:f}" for adapter in setup.adapters or []]
    overrides = {name: value for name, value in (setup.runtime or {}).items() if name in ADAPTING}
    # The server's own defaults count here, and not those that come with the file.
    settings = Settings(model=model, model_defaults=False, watch="off", trace=False, lora=tuple(adapters), **overrides)
    file = ModelFile(engine, settings.changed(REFERENCE), log)
    weights = file.header.parameters
    if setup.parameters and abs(weights - setup.parameters) > _SAME_SIZE * setup.parameters:
        raise InputError(
            f"{file.header.path.name} has {weights:,} weights, and the server's model {setup.parameters:,}"
        )
    file.call(jobs.load_model, file.settings)
    return file


@dataclass
class Score:
    """What the file makes of a server's greedy reply."""

    prompt_tokens: int
    gaps: list[float]  # of each plausible token: how many nats less likely it is than the likeliest
    implausible: dict[str, Any] | None  # the first token that is not


class ServerFile(Runner):
    """Stands in for the server, for the changes that no request can make.

    `asked` is the recorded request with the server's samplers and cache types. `render` gives the server's own prompt
    for a change and a draw, if it shows that.
    """

    place = "on its file, run here"

    def __init__(
        self, file: ModelFile, asked: Request, symptom: Symptom, render: Callable[[Change, int], str | None]
    ) -> None:
        self.file = file
        self._asked = asked
        self._symptom = symptom
        self._render = render

    def takes(self, change: Change) -> bool:
        """With the server's prompt, a local run parses no call and is given no image."""
        can_show_the_fault = not (self._symptom.is_structural or self._symptom.is_error or self._asked.images)
        return can_show_the_fault and all(name in SPECS for name in change.settings)

    def run(self, change: Change, draw: int) -> Recording:
        return generate(self.file.engine, self.request(change, draw), self.file.log)

    def request(self, change: Change, draw: int) -> Request:
        """The request for a trial. It has the server's own prompt, unless the change is to the template."""
        seed = seed_of(self._asked.settings.seed, draw)
        settings = self._asked.settings.changed(change.settings, seed=seed, max_tokens=self._symptom.room)
        changes_template = any(name in change.settings for name in _ASKING_FOR_A_TEMPLATE)
        prompt = None if changes_template else self._render(change, draw)
        if prompt is None:
            return Request(messages_of_trial(self._asked.messages, settings, change, draw), settings)
        return _raw_request(prompt, settings)

    def score(self, reply: Recording, chunks: list[str], prompt: str | None) -> Score:
        """Score the text of a server's greedy reply on the CPU reference, after its prompt if that is known."""
        settings = self._asked.settings.changed(REFERENCE)
        request = Request(reply.request.messages, settings) if prompt is None else _raw_request(prompt, settings)
        ended = False  # a stop string may have ended it
        return Score(**self.file.call(teacher_forcing.score_reply, request, chunks, ended, IMPLAUSIBLE_GAP))

    def template_in_use(self, reported_source: str, folder: Path) -> TemplateInUse:
        """Find whose template the server uses, by rendering the file's and the one that it reports."""
        prompt = self._render(UNCHANGED, 0)
        if prompt is None or self._asked.settings.raw:
            return TemplateInUse("server", runs_here=False)
        is_replaced = bool(reported_source) and reported_source.strip() != self.file.own_template.strip()
        if not is_replaced:
            is_own = self._renders(None, prompt)
            return TemplateInUse("model_file") if is_own else TemplateInUse("server", runs_here=False)
        template = folder / "server.jinja"
        template.write_text(reported_source, encoding="utf-8")
        if self._renders(str(template), prompt):
            return TemplateInUse("setup", str(template))
        return TemplateInUse("setup", runs_here=False)

    def _renders(self, template: str | None, prompt: str) -> bool:
        """Whether a template gives the server's prompt here. A server shows its prompt without the BOS token."""
        preview = self.file.preview(replace(self._asked, settings=self._asked.settings.changed(template=template)))
        if preview is None:
            return False
        first, *rest = preview.spans
        without_bos = "".join(span.text for span in rest) if first.special else preview.text
        return prompt.strip() in (preview.text.strip(), without_bos.strip())


def local_request(recorded: Request, file: ModelFile, values: dict[str, Any], context: int) -> Request:
    """A server's request as a local one, with those of these values that are valid settings."""
    settings = file.settings.changed(recorded.settings.values("Prompt"), context=context, system=None, template=None)
    settings = settings.changed(special=settings.raw)
    for name, value in values.items():
        with suppress(InputError):
            settings = settings.changed({name: value})
    if settings.cache_type_v != "f16":
        settings = settings.changed(flash_attn="auto")
    return Request(recorded.with_system(), settings)


def _raw_request(prompt: str, settings: Settings) -> Request:
    return Request([Message("user", prompt)], settings.changed(tools=None, tool_choice="auto", raw=True, special=True))
