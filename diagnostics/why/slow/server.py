"""A slow reply of a server.

Its settings are changed in a request where it takes that, and otherwise by a restart. If it was not launched here,
this build stands in for it, with its file and its flags.
"""

from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from pathlib import Path

from tokenglass.diagnostics.bench.gain import FEWEST_PAIRS, Gain, Times
from tokenglass.diagnostics.bench.pace import BOTH_PHASES, PREFILL, Changes
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import folder
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.slow import server_cache
from tokenglass.diagnostics.why.slow.local_timer import LocalTimer
from tokenglass.diagnostics.why.slow.server_timers import Prober, RequestTimer, RestartTimer
from tokenglass.diagnostics.why.slow.subject import (
    PROBE_PREFILL_MS,
    CacheMiss,
    CannotTry,
    Rerun,
    SlowReply,
    Timer,
    one_message,
    reply_to,
    times_of,
)
from tokenglass.diagnostics.why.speed import Ceiling
from tokenglass.diagnostics.why.subjects.server import address_of, require_same_model
from tokenglass.engine import Engine, InputError, Reply, Settings
from tokenglass.engine.errors import NoRuntime
from tokenglass.engine.events import Exchange
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.remote import bodies, samplers
from tokenglass.engine.remote.apis import api_of
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.launch import LaunchedServer
from tokenglass.engine.remote.runtime import Launched, start_times
from tokenglass.engine.system import instructions
from tokenglass.engine.system.gpus import gpus_present
from tokenglass.engine.system.load import bytes_read_by
from tokenglass.engine.system.machine import free_memory
from tokenglass.engine.worker.handles import jobs

_DEPTH_PREFILL_MS = 1500
_RESEND_MS = 2000  # of decoding, when the recorded request is sent again
_FEWEST_RESENT_TOKENS = 3
_WORTH_RESENDING = 1.3  # a smaller gain since the reply needs no second look
_LONGEST_RESENT_PREFILL_MS = 20_000
_MOST_LEAD = 1.5  # a server that is this many times as fast as the stand-in has a GPU, or is otherwise unlike it
_NOT_TO_BE_CHANGED = "Its settings cannot be changed from here. With --launch, llama-server is restarted with others."


class SlowServerReply(SlowReply):
    """`model` is the server's file, if it does not name that. What it opens is closed with `stack`."""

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
        self._endpoint = endpoint
        self._model = model
        self._stack = stack

        log.doing("Learning the server's set-up")
        self._address = Settings(**address_of(endpoint, recording))
        loaded = endpoint.load(settings=self._address)
        exchange = recording.prompt.exchange if recording.prompt else None
        if not launched and not (exchange and exchange.tapped):
            require_same_model(recording.loaded, loaded)
        own_request = replace(
            recording.request, settings=recording.request.settings.changed(self._address.values("Model"))
        )
        self._exchange = exchange or endpoint.prepare(own_request)
        self._prober = Prober(endpoint, self._address, self._exchange)
        with suppress(Refused, InputError):  # it may take only chats
            self._prober.time(BOTH_PHASES)  # which loads its model, if it must
        known = Launched()
        if launched:
            start_of_log = next(launched.read_log(), b"").decode()
            known = Launched(launched.command.arguments, start_of_log)
        self._runtime = endpoint.runtime(self._address, self._exchange, known)

        values = self._runtime.values
        self.threads = values.get("threads")
        self.threads_batch = values.get("threads_batch", self.threads)
        self.batch = values.get("batch")
        self.ubatch = values.get("ubatch")
        self.threads_are_known = self._runtime.threads_are_known
        self.device_share = self._runtime.device_share
        self.is_on_this_machine = bool(self._runtime.pids)

        self._prober.prompt_tokens = self._probed_tokens()
        self._prober.decode_depth = self._probed_depth()
        self._restarts: RestartTimer | None = None
        if launched and endpoint.server.takes_runtime_flags and launched.command.takes_more_flags:
            self._restarts = RestartTimer(self._prober, launched)
            self.command_for = self._restarts.command_for

        self._sent = folder.time_of(recording.trace) if recording.trace else None
        self._process_starts = start_times(self._runtime.pids)
        if self._sent and self._process_starts and self._process_starts[0] > self._sent:
            log.step("The server was started after this reply. The trials are of its present set-up, which may differ.")

    def _probed_tokens(self) -> int:
        whole = self.new_tokens or self.fewest_probed_tokens
        affordable = whole * PROBE_PREFILL_MS / max(1, self.phase_ms[PREFILL])
        return min(whole, max(self.fewest_probed_tokens, int(affordable)))

    def _probed_depth(self) -> int:
        """The reply's depth, if a short prefill reaches that. A step's time and its gains depend on it."""
        affordable = (self.new_tokens or 0) * _DEPTH_PREFILL_MS / max(1, self.phase_ms[PREFILL])
        return min(self.decode_depth, int(affordable))

    def runs_on_cpu(self) -> bool:
        if self.device_share is not None:
            return self.device_share < 1
        return not gpus_present()

    def _as_recorded(self) -> Prober:
        """The prober, with a launched server back at the user's own flags."""
        if self._restarts:
            self._restarts.start({})
        return self._prober

    def timer(self) -> Timer:
        if self._restarts:
            return self._restarts
        if self._endpoint.server.takes_runtime_fields:
            return RequestTimer(self._prober)
        if not self._endpoint.server.takes_runtime_flags or not self._runtime.values:
            raise CannotTry(_NOT_TO_BE_CHANGED)
        if not self._is_like_the_stand_in:
            raise CannotTry(f"It is faster than this build on the CPU, which so cannot stand in. {_NOT_TO_BE_CHANGED}")
        return self._stand_in

    # The stand-in

    @cached_property
    def _stand_in(self) -> LocalTimer:
        file = self._endpoint.file(self._address) or (Path(self._model) if self._model else None)
        if not file or not file.is_file():
            raise CannotTry("Its model's file is not at hand: -m can name it.")
        header = read_header(file)
        setup = self._endpoint.setup(self._address, self._exchange)
        if setup.parameters not in (None, header.parameters):
            raise CannotTry(f"{file.name} is not the server's model.")
        if setup.adapters:
            raise CannotTry("It has adapters, which a stand-in would lack.")
        if header.size > free_memory():
            raise CannotTry("There is no memory for a second copy of its model.")
        values: Changes = (setup.runtime or {}) | self._runtime.values | {"gpu_layers": 0}
        settings = Settings(**values, model=str(file), model_defaults=False, device="none", draft="off", watch="off")
        engine = self._stack.enter_context(Engine(settings))
        try:
            engine.call(jobs.build)
        except NoRuntime as error:
            raise CannotTry(f"This build cannot stand in for it, because {error}") from None
        return LocalTimer(engine, settings, self)

    def _time_stand_in(self) -> Times:
        """What the server's probes do, with the sampler."""
        prompt = self._prober.prompt_for(BOTH_PHASES)
        greedy = {"raw": True, "temperature": 0, "ignore_eos": True, "max_tokens": self._prober.reply_tokens}
        request = one_message(prompt, self._stand_in.settings.changed(greedy))
        return times_of(reply_to(self._stand_in.engine, request), with_prefill=True)

    @cached_property
    def _is_like_the_stand_in(self) -> bool:
        self._time_stand_in()  # the first call of a context is slow
        ours = self._time_stand_in()
        theirs = self._as_recorded().time(BOTH_PHASES)
        has_lead_in_all = all(ours[phase] > _MOST_LEAD * theirs[phase] for phase in ours.keys() & theirs.keys())
        return not self.device_share and not has_lead_in_all

    def with_another_build(self) -> Rerun:
        if not self.is_on_this_machine or not self._endpoint.server.runs_gguf:
            raise CannotTry("It is not known to run a GGUF on this machine, so no other build can be compared.")
        if self._has_drafted:
            raise CannotTry("It drafts, which Tokenglass's build would not do in the same way.")
        self._time_stand_in()
        as_recorded = partial(self._as_recorded().time, BOTH_PHASES)
        return Rerun("Tokenglass's own build", as_recorded, self._time_stand_in, "on the same file and flags")

    def missing_instructions(self) -> list[str] | None:
        return instructions.missing_from(self._runtime.log) if self.is_on_this_machine else None

    def ceiling(self) -> Ceiling:
        rate = _decode_rate(self.recording)
        if not self.is_on_this_machine or not rate or self._has_drafted:
            raise CannotTry("That needs a server on this machine, and the speed of a reply without drafts.")
        return replace(self._stand_in.ceiling(rate, is_on_cpu=self._is_like_the_stand_in), timed_now=False)

    # The recorded request

    def _resend(self) -> Reply:
        """The recorded request, for a short reply."""
        api = api_of(self._exchange)
        affordable = int(_RESEND_MS / 1000 * (_decode_rate(self.recording) or 0))
        tokens = max(_FEWEST_RESENT_TOKENS, min(self.recording.completion_tokens or affordable, affordable))
        body = samplers.with_field(api, self._exchange.body, api.limit_field(self._exchange.body), tokens)
        request = bodies.read(Exchange(self._exchange.path, body, self._exchange.streamed), self._address)
        request.settings = request.settings.changed(self._address.values("Model"))
        return reply_to(self._endpoint, request)

    def gain_by_now(self) -> Gain:
        rate = _decode_rate(self.recording)
        if not rate or self.phase_ms[PREFILL] > _LONGEST_RESENT_PREFILL_MS:
            raise CannotTry("The reply has no speed of decoding, or its prompt takes too long to send again.")
        self._as_recorded()
        ratios: list[float] = []
        while len(ratios) < FEWEST_PAIRS and all(ratio > _WORTH_RESENDING for ratio in ratios):
            ratios.append((_decode_rate(self._resend()) or rate) / rate)
        return Gain.of(ratios)

    @property
    def _has_drafted(self) -> bool:
        return bool(self.recording.done and self.recording.done.drafted)

    def without_drafts(self) -> list[Rerun]:
        done = self.recording.done
        if not done or not done.drafted:
            if not self._endpoint.server.takes_runtime_flags:
                raise CannotTry("The server does not tell whether it drafted.")
            return []
        restarts = self._restarts
        if not restarts:
            raise CannotTry(_NOT_TO_BE_CHANGED)

        def time(changes: Changes) -> Times:
            restarts.start(changes)
            return times_of(self._resend(), with_prefill=False)

        off = {"draft": "off"}
        return [Rerun(restarts.spell(off), partial(time, {}), partial(time, off), restarts.where, off)]

    @property
    def _cache_began(self) -> datetime | None:
        """When the process that made the reply began, if that is still the one in sight. Ollama's is its youngest."""
        if not self._sent or not self._process_starts:
            return None
        ended = self._sent + timedelta(milliseconds=self.speed.time.total_ms)
        return self._process_starts[-1] if self._process_starts[-1] < ended else None

    def cache_miss(self) -> CacheMiss | None:
        recorded_miss = partial(server_cache.recorded_miss, self.recording, self._cache_began, self._resend)
        try:
            miss = server_cache.cache_that_is_off(self._as_recorded(), self.recording, self._cache_began)
        except (CannotTry, Refused):
            miss = recorded_miss()
            if not miss:
                raise
        return miss or recorded_miss()

    # Its memory and its devices

    def paged_bytes(self) -> float:
        prober = self._as_recorded()
        prober.send(prober.new_prompt(1), 1)  # a trial may have left its model to be loaded again
        pids = self._endpoint.runtime(self._address, self._exchange, Launched()).pids
        before = bytes_read_by(pids)
        reply = prober.send(prober.new_prompt(1), prober.reply_tokens)
        after = bytes_read_by(pids)
        if before is None or after is None:
            raise CannotTry("What its process reads from disk is not in sight.")
        return (after - before) / (reply.completion_tokens or 1)

    def placements(self) -> list[Changes]:
        if self.device_share == 1:
            return []
        if "gpu_layers" in self._runtime.values and (self._restarts or self._endpoint.server.takes_runtime_fields):
            return [{"gpu_layers": "auto"}]
        return []


def _decode_rate(reply: Reply) -> float | None:
    """By the server's own clock where it tells that, since it may hold chunks back."""
    steps = (reply.completion_tokens or 0) - 1
    if reply.done and reply.done.decode_ms and steps > 0:
        return steps / reply.done.decode_ms * 1000
    return reply.tokens_per_second
