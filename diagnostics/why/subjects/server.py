"""A reply that a server made, for `--url` or through the tap."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenglass.diagnostics.compare.reference import OWN_REPLIES, SAME_FILE
from tokenglass.diagnostics.detectors.findings import Finding, kinds_at
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.redacted import without_folder
from tokenglass.diagnostics.why.guesses import LocalModel
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects import greedy, server_file, server_report
from tokenglass.diagnostics.why.subjects.model_file import ModelFile
from tokenglass.diagnostics.why.subjects.request_runner import RequestRunner
from tokenglass.diagnostics.why.subjects.resends import Resends
from tokenglass.diagnostics.why.subjects.restarts import Restarts
from tokenglass.diagnostics.why.subjects.server_file import ServerFile
from tokenglass.diagnostics.why.subjects.server_report import FailingRequest
from tokenglass.diagnostics.why.subjects.subject import (
    Comparison,
    Cure,
    Diagnosis,
    Runner,
    Subject,
    TemplateInUse,
    as_flag,
)
from tokenglass.diagnostics.why.symptom import Symptom, kinds_in, token_count
from tokenglass.diagnostics.why.trials import UNCHANGED, Change, Outcome, is_set
from tokenglass.engine import Engine, EngineError, InputError, InternalError, structured
from tokenglass.engine.errors import NoRuntime
from tokenglass.engine.events import Exchange, Loaded
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import Unreachable
from tokenglass.engine.remote.launch import LaunchedServer

_CHARACTERS_PER_TOKEN = 2  # at least, to size a context for a prompt that nobody counted
_SPARE_CONTEXT = 2048  # tokens, for the template and the tools


class ServerReply(Subject):
    """`model` is the server's file, if it does not name that. `launched` is the server, if Tokenglass started it.

    What it opens is closed with `stack`.
    """

    runtime_verdict = "server"
    reference = SAME_FILE._replace(blind_to=f"{SAME_FILE.blind_to}, or the server's state when it made the reply")
    basis = OWN_REPLIES._replace(blind_to="a fault in its model file or its runtime")
    runner: RequestRunner

    def __init__(
        self,
        endpoint: Endpoint,
        recording: Recording,
        log: Log,
        model: str | None,
        launched: LaunchedServer | None,
        stack: ExitStack,
    ) -> None:
        super().__init__(recording, log)
        self.backend = endpoint
        self.endpoint = endpoint
        self.messages = recording.request.with_system()
        self._model = model
        self.launched = launched
        self._stack = stack

        if launched and not launched.answers():  # the reply may have crashed it
            launched.start()
        log.doing("Learning the server's set-up")
        seed = recording.prompt.seed if recording.prompt else None
        self.settings = recording.request.settings.changed(address_of(endpoint, recording), seed=seed, trace=False)
        self.loaded = endpoint.load(settings=self.settings)
        exchange = self._recorded_exchange()
        if not launched and not exchange.tapped:  # the tap knows only the name that the client gave
            require_same_model(recording.loaded, self.loaded)
        self.runner = RequestRunner(endpoint, self.settings, exchange, self.symptom, launched)
        self.context = self.loaded.context
        self.setup = self.runner.setup
        self.sampling = self.runner.sampling
        self.other_samplers = endpoint.server.other_samplers
        adapters = tuple(adapter.name for adapter in self.setup.adapters or ())
        self.runtime = (self.setup.runtime or {}) | {"lora": adapters}
        self.resends = Resends(self.runner, self.symptom, log)

    def _recorded_exchange(self) -> Exchange:
        exchange = self.recording.prompt.exchange if self.recording.prompt else None
        if exchange and exchange.missing_images:
            raise InputError("that request cannot be sent again: its images are not in `images/` beside the trace")
        return exchange or self._in_own_api()

    def _in_own_api(self) -> Exchange:
        """The request as Tokenglass would send it, in the API in which this server takes the most."""
        return self.endpoint.prepare(
            replace(self.recording.request, settings=self.settings, scored=False, verbatim=None)
        )

    # Sending it again

    def repeats(self) -> bool:
        return self.resends.as_recorded.outcome is Outcome.REPRODUCED

    def client(self) -> Client:
        return Client(self.endpoint, self.settings)

    def runner_for(self, change: Change) -> Runner | None:
        runner = self._request_runner_for(change.settings)
        if runner:
            return runner
        return self.stand_in if self.stand_in and self.stand_in.takes(change) else None

    def _request_runner_for(self, settings: Mapping[str, Any]) -> RequestRunner | None:
        if self.runner.takes(settings):
            return self.runner
        if self._own_api and self._own_api.takes(settings):
            return self._own_api
        return None

    @cached_property
    def _own_api(self) -> RequestRunner | None:
        """The same request with the same samplers, for those that the recorded API has no field for."""
        try:
            runner = RequestRunner(self.endpoint, self.settings, self._in_own_api(), self.symptom, self.launched)
        except InputError:
            return None
        runner.body = runner.with_samplers(runner.body, self.sampling)
        runner.sampling = self.sampling
        runner.place = "in the server's own API"
        return runner

    def prompt(self, change: Change, draw: int = 0) -> str | None:
        request = self.runner.request(self.runner.body_of(change, draw))
        if request.images or request.settings.raw or self.runner.api.embeds:
            return None
        try:
            return self.endpoint.rendered(request)
        except Unreachable:
            return None  # a trial has brought it down

    def cut_prompt(self) -> Finding | None:
        """The finding that the server read only part of the prompt.

        A client may have asked for no counts, and the tap cannot ask a server what it left out. So this may ask again.
        """
        recorded = _truncation_in(self.recording)
        was_counted = self.recording.prompt_tokens is not None and not self.endpoint.server.hides_cut_prompts
        if self.runner.api.embeds or self.symptom.is_error or (was_counted and not recorded):
            return recorded
        self.log.doing("Sending it again, to count its prompt")
        body = self.runner.counted(self.runner.limited(self.runner.body, 1))
        reply = self.runner.send(body)
        self.prompt_tokens = self.prompt_tokens or reply.prompt_tokens
        cut_now = _truncation_in(reply)
        if cut_now:
            self.resends.failing = FailingRequest(self.runner, body, reply, _cut_outcome)
        elif recorded:
            self.log.step("The server does not cut the same request now.")
        return cut_now or recorded

    # Its file, run here

    @cached_property
    def file(self) -> ModelFile | str:
        if self.runner.api.embeds:
            return "A request for embeddings is not compared with the file."
        model = self._file_to_run()
        if not model and self.setup.wants_key:
            return f"The server names its model file only with its key: put that in ${self.settings.api_key_env}."
        if not model:
            return "The server's model file is not known here: give it with -m FILE."
        engine = self._stack.enter_context(Engine())
        cancellation = self._stack.enter_context(self.endpoint.cancellable())
        self._stack.enter_context(cancellation.on_cancel(engine.cancel))
        self.log.doing("Loading the server's file")
        try:
            return server_file.open_file(engine, model, self.setup, self.log)
        except InputError as error:
            if model == self._model:
                raise
            return f"The server's model cannot be run here: {error}."
        except NoRuntime as error:
            return f"The server's model cannot be run here, because {error}"

    def _file_to_run(self) -> str | None:
        """The server's own file if it is in sight, since any other would make the comparison unfair."""
        own = self.endpoint.file(self.settings)
        if own is None or (self._model and own.is_dir()):
            return self._model
        if self._model and Path(self._model).resolve() != own.resolve():
            self.log.explanation.flaws.append(f"-m was not used, because the server names its own file, {own.name}.")
        return str(own)

    @cached_property
    def stand_in(self) -> ServerFile | None:
        if isinstance(self.file, str):
            return None
        request = self.recording.request
        characters = sum(len(message.content) for message in request.with_system())
        prompt_tokens = self.prompt_tokens or characters // _CHARACTERS_PER_TOKEN
        context = prompt_tokens + max(self.symptom.room, token_count(self.recording)) + _SPARE_CONTEXT
        values = self.sampling | (self.setup.runtime or {}) | {"seed": self.settings.seed}
        asked = server_file.local_request(request, self.file, values, context)
        return ServerFile(self.file, asked, self.symptom, self.prompt)

    @property
    def is_matched_by_its_file(self) -> bool:
        """Whether a run of its file here has the server's prompt, and all that is known to shape its replies."""
        has_own_sampler = any(is_set(self.sampling, name, off) for name, off in self.other_samplers.items())
        has_bias = bool(self.runner.requested.get("logit_bias"))
        has_prompt = self.recording.request.settings.raw or self.prompt(UNCHANGED) is not None
        must_call = structured.must_call(self.recording.request.settings)
        return has_prompt and not (has_own_sampler or has_bias or must_call or self.setup.unmatched_flags)

    @cached_property
    def template(self) -> TemplateInUse:
        if self.stand_in is None:
            return TemplateInUse("server", runs_here=False)
        folder = Path(self._stack.enter_context(TemporaryDirectory()))
        return self.stand_in.template_in_use(self.endpoint.template(self.settings), folder)

    def local_model(self) -> LocalModel | None:
        if self.stand_in is None or self.recording.request.images:
            return None
        return LocalModel(self.stand_in.file.engine, self.stand_in.request(UNCHANGED, draw=0))

    # Comparing it with its file

    @cached_property
    def comparison(self) -> Comparison:
        """Have the server reply greedily, and score that reply under its file."""
        if self.stand_in is None:
            return Comparison(None, str(self.file))
        if self.setup.unmatched_flags:
            flags = " and ".join(self.setup.unmatched_flags)
            return Comparison(None, f"The server runs with {flags}, which its file cannot be given here.")
        server = self.endpoint.server
        runner = self._request_runner_for(greedy.needed_changes(server, self.sampling))
        if runner is None:
            return Comparison(None, "No request turns off all of the server's samplers.")

        self.log.doing("Comparing the server's greedy reply with its file")
        body = greedy.greedy_body(server, runner)
        if not (self.symptom and self.repeats()):  # otherwise it uses the cache if the fault came only with that
            body = runner.uncached(body)
        reply = runner.send(body)
        scorer = greedy.Scorer(self.endpoint, self.stand_in)
        try:
            score = scorer.score(reply)
        except greedy.CannotScore as reason:
            return Comparison(None, str(reason))
        except InternalError:
            raise
        except (EngineError, InputError) as error:
            return Comparison(None, f"Its file could not score the reply: {error}.", went_wrong=True)

        if not score.implausible:
            return self._agreement(scorer, len(score.gaps))
        samplers = runner.api.sampling(body)
        self.resends.failing = FailingRequest(
            runner, body, reply, scorer.outcome, [*samplers, "lora", "stream_options"]
        )
        self.log.explanation.first_token = score.implausible["first_token"]
        self.log.explanation.evidence["implausible"] = score.implausible
        where = "Token {first_token} of the server's greedy reply is {token!r}, where its file here gives {expected!r}."
        cache_explains = bool(self.lossy_cache) and scorer.is_implausible_with_its_cache(reply)
        return Comparison(False, where.format(**score.implausible), cache_explains=cache_explains)

    def _agreement(self, scorer: greedy.Scorer, tokens: int) -> Comparison:
        """The server computes correctly now. A recorded reply that was greedy can show whether it did then."""
        name = scorer.file.file.header.path.name
        account = f"{name}, run here, finds a new greedy reply of the server's plausible (tokens compared: {tokens})."
        was_greedy = self.setup.sampling and not greedy.needed_changes(self.endpoint.server, self.sampling)
        if self.symptom or not was_greedy:
            return Comparison(True, account, of_new_reply=True)
        recorded = replace(self.recording, request=self.runner.request(self.runner.recorded_body))
        outcome = scorer.outcome(recorded)
        if outcome is Outcome.REPRODUCED:
            doubt = f"The recorded reply is not what {name} gives, and a new one is: the server has changed."
            return Comparison(None, doubt, went_wrong=True)
        return Comparison(True, account, of_new_reply=outcome is not Outcome.CLEAN)

    def diagnose(self) -> Diagnosis:
        assert self.resends.failing
        disagreement = self.comparison.account
        is_garbled = not kinds_at("decoding").isdisjoint(kinds_in(self.resends.failing.reply))
        summary = f"The server {'decodes' if is_garbled else 'computes'} this reply wrongly. {disagreement}"
        cures = self.cures_by_restarting()
        unshared = self._unshared_setup()
        if cures or is_garbled or not unshared:
            return Diagnosis(summary, cures)
        summary = f"The server does not write what its file gives here. {disagreement}"
        return Diagnosis(summary, advice=f"{unshared} If that is not the cause, it is worth a bug report.")

    def _unshared_setup(self) -> str:
        """A sentence on what the server may have that the comparison lacked. Empty if there is nothing."""
        if self.setup.runtime is None:
            hidden = "RoPE settings, overrides and cache types"
            if self.setup.adapters is None:
                hidden = f"adapters, samplers, {hidden}"
            return f"Check the server's {hidden}, which it does not show, so the comparison did not share them."
        if self._model and self.endpoint.file(self.settings) is None:
            return "Check that -m names the very file that the server runs."
        if self.lossy_cache:
            return f"Start the server without {self.describe(self.lossy_cache)}, which the comparison did not share."
        return ""

    def cures_by_restarting(self, *, in_several_draws: bool = False) -> list[Cure]:
        """The flags of a launched server that end the fault.

        Any flag changes the rounding, which alone can end a weak model's loop. That is what several draws are for.
        """
        if not self.launched or not self.resends.failing:
            return []
        trial = self.resends.outcome_of_several_draws if in_several_draws else self.resends.failing.trial
        return Restarts(self.launched, trial, self.log).find_cures(
            takes_runtime_flags=self.endpoint.server.takes_runtime_flags, keeps_model=not self.symptom.is_error
        )

    # Words

    def is_server_default(self, name: str) -> bool:
        return name not in self.runner.requested

    def describe(self, values: Mapping[str, Any]) -> str:
        """A sampler is a field of a request, and anything else is in the server's command line."""
        return ", ".join(map(self._describe, values, values.values()))

    def _describe(self, name: str, value: Any) -> str:
        if name == "lora":
            return "no adapter"
        if name in self.runtime:
            return as_flag(name, value)
        field = self.endpoint.server.sampler_field(self.runner.api, name) or name
        return f"no {field}" if value in (None, ()) else f"{field} {json.dumps(value)}"

    def prepare_report(self) -> None:
        if self.resends.failing:
            exchange = server_report.shrink(self.resends.failing, self.log)
        else:
            exchange = self.runner.exchange(bodies.without_identity(self.runner.body))
        explanation = self.log.explanation
        explanation.reproduce = server_report.command(self.loaded, exchange, self.settings, self.launched)
        template = self.template if self.stand_in and self.prompt(UNCHANGED) is not None else None
        explanation.environment |= server_report.facts(self.loaded, self.setup, template)
        if isinstance(self.file, ModelFile):
            explanation.environment |= self.file.facts()


def address_of(endpoint: Endpoint, recording: Recording) -> dict[str, Any]:
    """The settings that send a request to this endpoint, for the model that made the reply."""
    address = {name: getattr(endpoint.settings, name) for name in ("url", "api_key_env", "timeout")}
    model = recording.request.settings.model
    if not model and recording.loaded:
        model = recording.loaded.name
    return address | {"model": model or None}


def require_same_model(then: Loaded | None, now: Loaded) -> None:
    """llama-server answers with its one model whatever the name. Only the names of files can be compared."""
    names = [without_folder(loaded.name) for loaded in (then, now) if loaded and loaded.name.endswith(".gguf")]
    if len(set(names)) > 1:
        raise InputError(f"that reply came from {names[0]}, and the server now runs {names[1]}")


def _truncation_in(reply: Recording) -> Finding | None:
    return next((finding for finding in reply.faults if finding.kind == "truncated_prompt"), None)


def _cut_outcome(reply: Recording) -> Outcome:
    return Symptom(kinds=("truncated_prompt",)).judge(reply).outcome
