"""Why a server's reply went wrong: the server, its model file, the prompt, the sampling, or the model."""

import os
from contextlib import ExitStack
from functools import cached_property
from typing import cast

from tokenglass.diagnostics.compare.reference import OWN_REPLIES, SAME_FILE
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import STRUCTURAL, Finding, kinds_at
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import flags, shrinking
from tokenglass.diagnostics.why.explanation import Culprit, Explanation, Verdict
from tokenglass.diagnostics.why.resending import ERROR, Resending, symptoms
from tokenglass.diagnostics.why.structure import PARSER, Structure
from tokenglass.diagnostics.why.twin import Twin
from tokenglass.engine import Backend, Engine, EngineError, InputError, Listener
from tokenglass.engine.events import Progress
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.command_secrets import without_secrets
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import is_client_error
from tokenglass.engine.remote.launch import LaunchedServer

_NEUTRAL: Record = {"repeat_penalty": 1, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_NEUTRAL |= {"dry_multiplier": 0, "xtc_probability": 0, "typical_p": 1, "mirostat": 0, "ignore_eos": False}
_NEUTRAL |= {"logit_bias": None, "stop": None, "stop_sequences": None}
_REPLY_KEPT = 2000  # characters of the reply to the smallest request
_REPORT = "It is worth a bug report, which `tokenglass why --report` writes."


class _Inquiry:
    def __init__(self, server: Resending, stack: ExitStack, model: str | None) -> None:
        self.server, self._stack, self._model = server, stack, model
        self.found = Explanation(reference=OWN_REPLIES.name, blind_to="a fault in its model file or its runtime")
        self.note, self.seen = self.found.steps.append, " and ".join(server.wanted).replace("_", " ")
        self.structure, self.body = Structure(server, self.found), server.body
        self.repeats = self.computes = False  # the fault comes again; and it is in how the server computes

    def blame(
        self, verdict: Verdict, summary: str, advice: str, setting: str | None = None, culprit: Culprit | None = None
    ) -> bool:
        self.found.culprit = culprit if self.structure.kinds else None
        return self.found.conclude(verdict, summary, advice, setting)

    def again(self, body: Record, label: str, anew: bool = False) -> Recording:
        reply = self.server.send(body, label, anew)
        outcome = ", ".join(symptoms(reply)) or ("clean" if self.server.is_clean(reply) else "unfinished")
        self.note(f"Sent again, {label}: {outcome}.")
        return reply

    @cached_property
    def twin(self) -> Twin | None:
        model = self._model or self.server.endpoint.file(self.server.settings)
        if not model or self.server.api.embeds:
            self.note("The server's model file is not known here; -m FILE would compare the server with it.")
            return None
        engine = self._stack.enter_context(Engine())
        self._stack.enter_context(
            self._stack.enter_context(self.server.endpoint.cancellable()).on_cancel(engine.cancel)
        )
        try:
            twin = Twin(engine, str(model), self.server)
            twin.load()
        except InputError as error:
            if self._model:
                raise
            self.note(f"The server's model file cannot be run here: {error}.")
            return None
        return twin

    def greedy(self, body: Record) -> Record:
        """Without anything that moves the likeliest token."""
        given = self.server.api.sampling(body) | self.server.api.neutral_sampling
        for key, value in {"temperature": 0, **{key: _NEUTRAL[key] for key in given if key in _NEUTRAL}}.items():
            body = self.server.setting(body, key, value)
        return body

    def reproduce(self) -> None:
        server = self.server
        bodies_ = {"with nothing cached": server.uncached(server.body), "as it was": server.body}
        for label, body in [*bodies_.items()][server.uncached(server.body) == server.body :]:
            if not self.repeats and server.fails(self.again(body, label)):
                self.repeats, self.body = True, body

    def refusal(self) -> bool:
        if self.server.wanted != [ERROR]:
            return False
        error = str(self.server.recording.error).rstrip(".")
        if not self.repeats:
            return self.blame(
                "server", f"The server failed once, and takes the same request now: {error}.", "See its log."
            )
        self.computes = not is_client_error(self.server.recording.status)
        if self.computes:
            return self.blame("server", f"The server fails on this request each time: {error}.", _REPORT)
        return self.blame(
            "prompt",
            f"The server refuses this request each time: {error}.",
            "The smallest request shows what it refuses.",
        )

    def truncation(self) -> bool:
        """A client may have asked for no counts, and the tap cannot ask a server what it left out."""
        server, cut = self.server, _cut(self.server.recording)
        unsure = server.recording.prompt_tokens is None or server.endpoint.server.hides_cut_prompts
        if not cut and unsure and not server.api.embeds:
            short = server.counted(server.setting(self.body, server.api.limit_key, 1))
            if cut := _cut(server.send(short, "to count its prompt")):
                self.body, self.repeats = short, True
        if cut and self.repeats:
            self.server.wanted, self.body = [cut.kind], self.server.setting(self.body, self.server.api.limit_key, 1)
        now = "" if self.repeats else " It does not cut the same request now."
        return cut is not None and self.blame(
            "server", f"The server cut the prompt and gave no error. {cut.message}{now}", cut.advice, "context"
        )

    def streaming(self) -> bool:
        if not (self.repeats and self.server.exchange(self.body).streamed):
            return False
        whole = {key: value for key, value in self.body.items() if key != "stream_options"} | {"stream": False}
        if self.server.is_clean(self.again(whole, "not streamed")) and self.server.fails(
            self.again(self.body, "streamed once more", True)
        ):
            advice = PARSER if self.structure.kinds else f"Turn streaming off. {_REPORT}"
            return self.blame("server", f"The {self.seen} comes only in a streamed reply.", advice, "stream", "parser")
        return False

    def prompt(self) -> bool:
        """A client sends the server's faulty replies back, so a message is blamed only if the fault goes with it."""
        kinds = {*self.server.wanted} - {*STRUCTURAL}

        def faults(text: str) -> list[str]:
            return [finding.message for finding in scan_text(text[-100_000:]) if finding.kind in kinds]

        for message in self.server.recording.request.with_system() if kinds and self.repeats else ():
            if shared := faults(message.content):
                mended = bodies.rewritten(self.body, lambda _, text: "Go on." if faults(text) else text)
                if not self.server.is_clean(self.again(mended, "without the messages that have the same fault")):
                    return False
                summary = (
                    f"The model follows its prompt: a message of the {message.role} has the same fault. {shared[0]}"
                )
                return self.blame("prompt", summary, "Edit that message, or start a new conversation.")
        return False

    def model_file(self) -> bool:
        if not self.twin:
            return False
        if not (result := self.twin.failed_check()):
            self.note(f"{self.twin.name} passes the checks that need no original.")
            return False
        self.note(f"{result.id}: {result.summary}")
        found = self.found
        found.evidence[result.id], found.reference, found.blind_to = (
            result.evidence,
            result.reference or "",
            result.blind_to or "",
        )
        return self.blame("model_file", f"The model file is faulty. {result.summary}", result.advice)

    def computation(self) -> bool:
        """Whether the server's likeliest tokens are those of its file."""
        if not self.twin:
            return False
        body = self.greedy(self.body if self.repeats else self.server.uncached(self.body))
        wrong = self.twin.implausible(reply := self.again(body, "greedily, to compare with its file"))
        if wrong is None:
            self.note("Its reply cannot be scored here: the prompt or the tokens cannot be rebuilt.")
            return False
        self.found.reference, self.found.blind_to = SAME_FILE
        if not wrong:
            self.note(f"{self.twin.name}, run here, finds every token of the greedy reply plausible.")
            return False
        self.body, self.repeats, self.computes = body, True, True
        self.found.first_token, self.found.evidence["implausible"] = (
            wrong["first_token"],
            wrong | {"reply": reply.text[:400]},
        )
        where = "Token {first_token} of its greedy reply is {token!r}, where its file here gives {expected!r}.".format(
            **wrong
        )
        how = "decodes" if {*symptoms(reply)} & kinds_at("decoding") else "computes"
        return self.blame("server", f"The server {how} this reply wrongly. {where}", _REPORT)

    def sampling(self) -> bool:
        """A setting is blamed only if changing it does better than changing the seed alone."""
        server, given = self.server, self.server.api.sampling(self.body)
        seeds = [given["seed"] + step for step in (1, 2)] if isinstance(given.get("seed"), int) else [None, None]

        def clean(body: Record, label: str) -> bool:
            if server.api.sampling(body).get("temperature") == 0:
                return server.is_clean(self.again(body, label))
            tries = (
                self.again(server.setting(body, "seed", seed), f"{label}, seed {seed or 'unset'}", True)
                for seed in seeds
            )
            return all(map(server.is_clean, tries))

        if given.get("temperature") != 0 and (not self.repeats or clean(self.body, "with the same settings")):
            summary = (
                f"The {self.seen} does not come with another draw: it was unlucky, unless the server's state varies."
            )
            return self.blame("sampling", summary, "Regenerate.", "seed", "sampler")
        if not self.repeats:
            return False
        trials = {key: value for key, value in _NEUTRAL.items() if given.get(key) not in (None, value, [], {})}
        hot = given.get("temperature") is None or (
            isinstance(given["temperature"], int | float) and given["temperature"] > 0
        )
        for key, value in (trials | ({"temperature": 0} if hot else {})).items():
            self.found.flag = f"no {key}" if value is None else f"{key} {value}"
            if clean(server.setting(self.body, key, value), f"with {self.found.flag}"):
                was = given.get(key, "the server's default")
                name = bodies.SAMPLERS.get(key, key)
                return self.blame(
                    "sampling",
                    f"Sampling causes the {self.seen}: {key} is {was}.",
                    f"Send {self.found.flag}.",
                    name,
                    "sampler",
                )
        self.found.flag = None
        if trials and server.is_clean(self.again(self.greedy(self.body), "greedily, with no penalty")):
            summary = f"Sampling causes the {self.seen}: without {', '.join(trials)}, a greedy reply is clean."
            return self.blame(
                "sampling",
                summary,
                "Bring those back one at a time.",
                bodies.SAMPLERS.get(next(iter(trials))),
                "sampler",
            )
        return False

    def template(self) -> bool:
        """Whether the file is clean under its own template, and not under the server's."""
        if not (
            self.twin
            and self.repeats
            and (rendered := self.twin.prompt(reply := self.server.send(self.greedy(self.body), "greedily")))
        ):
            return False
        own = self.twin.answer(reply)
        self.note(f"Run here with the file's own template: {', '.join(symptoms(own)) or 'clean'}.")
        if self.server.fails(own):
            self.found.reference, self.found.blind_to = SAME_FILE
        if (
            not self.server.is_clean(own)
            or not own.prompt
            or own.prompt.text is None
            or own.prompt.text.endswith(rendered)
            or self.structure.kinds
        ):
            return False
        if not self.server.fails(self.twin.answer(reply, rendered)):
            return False
        self.found.evidence["prompts"] = {"server": rendered[-2000:], "file": own.prompt.text[-2000:]}
        summary = f"The server's chat template causes the {self.seen}: the file's own template does not."
        self.blame("server", summary, "Give the server the file's own template.", "template")
        self.found.culprit = "template"
        return True

    def decoding(self) -> bool:
        """What is left without a reference."""
        if "schema_violation" in self.server.wanted and self.repeats and self.structure.enforces():
            advice = "Its grammar may leave out a keyword: simplify the schema."
            return self.blame(
                "server", "The server enforces a simple schema, and not this one.", advice, None, "sampler"
            )
        if self.found.reference == SAME_FILE.name or not {*self.server.wanted} & kinds_at("decoding", "computation"):
            return False
        self.computes, self.found.blind_to = self.repeats, "whether the fault is the server's own or its model file's"
        return self.blame(
            "server",
            f"Neither the prompt nor the sampling explains the {self.seen}, and a working model does not write it.",
            _REPORT,
        )

    def fails(self, body: Record, label: str, anew: bool = False) -> bool:
        """Where the file has shown the server wrong, a smaller request must show that too."""
        reply = self.server.send(body, label, anew)
        if "implausible" in self.found.evidence and self.twin:
            return bool(self.twin.implausible(reply))
        return self.server.fails(reply)

    def restart(self, launched: LaunchedServer) -> None:
        """Without its file, a fault that a flag ends is the server's. A second wording shows that rounding did not."""
        undecided = (
            self.found.verdict == "model" and self.found.reference != SAME_FILE.name and not self.structure.kinds
        )
        if not (self.computes or undecided):
            return
        requests = [self.body, *shrinking.reworded(self.body) * undecided]
        failing = [body for body in requests if self.fails(body, "reworded")]
        cures = (
            flags.cures(launched, lambda label: any(self.fails(b, label, True) for b in failing), self.note)
            if failing == requests
            else {}
        )
        if cures:
            summary = (
                f"The server computes this reply wrongly, which gives the {self.seen}."
                if undecided
                else self.found.summary
            )
            name, self.found.flag = next(iter(cures.items()))
            self.found.evidence["avoided_by"] = [*cures.values()]
            self.blame(
                "server",
                f"{summary} The cause is {name}.",
                f"Avoid it with {' or '.join(cures.values())}. {_REPORT}",
                name,
            )

    def shrink(self) -> None:
        work = shrinking.Shrinking(self.server.api, self.body, lambda body: self.fails(body, "smaller"))
        before = shrinking.size(self.body)
        try:
            work.run()
        except EngineError as error:
            self.note(f"Shrinking ended early: {error}.")
        self.body = work.body
        if (after := shrinking.size(work.body)) < before:
            self.note(f"Shrunk the request from {before:,} to {after:,} characters in {work.tries} tries.")
        reply = self.server.send(self.body, "at its smallest")
        self.found.evidence["smallest_reply"] = {"text": reply.text[:_REPLY_KEPT], "error": reply.error}
        if self.body != bodies.without_identity(self.body):
            self.note("The request keeps fields that say who asked, with x for each text. That form was not tried.")
            self.body = bodies.with_blank_identity(self.body)


def explain(
    endpoint: Backend,
    recording: Recording,
    listener: Listener,
    model: str | None = None,
    launched: LaunchedServer | None = None,
) -> Explanation:
    """`model` is the server's file, if it does not name that. `launched` is the server, if Tokenglass started it."""
    listener(Progress("Checking the server"))
    with ExitStack() as stack:
        server = Resending(cast(Endpoint, endpoint), recording, listener, launched)
        it = _Inquiry(server, stack, model)
        found = it.found
        it.note(f"The reply shows {it.seen}." if it.seen else "No detector finds a fault in the reply.")
        if server.wanted:
            it.reproduce()
            causes = [it.refusal, it.truncation, it.structure.is_at_fault, it.streaming, it.model_file, it.computation]
            if not any(cause() for cause in (*causes, it.prompt, it.sampling, it.template, it.decoding)):
                _conclude(it)
        elif not (it.truncation() or it.model_file() or it.computation()):
            checked = ", and the server agrees with its model file" * (found.reference == SAME_FILE.name)
            found.conclude(
                "healthy", f"No detector fires{checked}.", "This does not say that the reply is true or useful."
            )
        if launched and server.endpoint.server.takes_runtime_flags:
            it.restart(launched)
        if it.repeats:
            it.shrink()
            found.evidence["smallest_request"] = it.body
        else:
            it.body = bodies.without_identity(it.body)
        keyed = server.settings.api_key_env if os.environ.get(server.settings.api_key_env) else None
        found.reproduce = bodies.curl(server.loaded.source.removesuffix("/v1"), server.exchange(it.body), keyed)
        if launched:
            wait = f"curl -so /dev/null --retry 300 --retry-delay 1 --retry-connrefused {launched.url}/health"
            found.reproduce = f"{without_secrets(launched.line)} &\n{wait}\n{found.reproduce}"
        if twin := vars(it).get("twin"):
            found.environment |= {"model file": twin.name, "model sha256": twin.checksum()}
        found.environment["server"] = server.loaded.build or "not known"
    return found


def _cut(reply: Recording) -> Finding | None:
    return next((each for each in reply.faults if each.kind == "truncated_prompt"), None)


def _conclude(it: _Inquiry) -> None:
    if not it.repeats:
        summary = (
            f"The same greedy request does not give the {it.seen} now, so the reply depended on the server's state."
        )
        it.blame("server", summary, "A prompt cache can tip a near tie. If it comes often, run `doctor --url`.")
        return
    shown = (
        "its file does the same here" if it.found.reference == SAME_FILE.name else "nothing else that was tried ends it"
    )
    summary = f"The {it.seen} is the model's own: it stays when greedy and unstreamed, and {shown}."
    it.blame("model", summary, "Rephrase the request, constrain the reply, or use a larger model.", None, "model")
