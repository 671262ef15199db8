"""What a server's maintainer needs: the smallest request that fails, and how the server was set up."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tokenglass.configs import SPECS, Settings
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.redacted import LEFT_OUT
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects import shrinker
from tokenglass.diagnostics.why.subjects.request_runner import RequestRunner
from tokenglass.diagnostics.why.subjects.subject import TemplateInUse
from tokenglass.diagnostics.why.trials import Outcome
from tokenglass.engine import EngineError
from tokenglass.engine.events import Exchange, Loaded
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.command_secrets import without_secrets
from tokenglass.engine.remote.launch import LaunchedServer
from tokenglass.engine.remote.setup import ServerSetup

_REPLY_KEPT = 2000  # characters of the reply to the smallest request
_UNTOLD = "not known"
_TEMPLATE_OWNERS = {"model_file": "the file's own", "setup": "not the file's own", "server": "the server's own"}


@dataclass
class FailingRequest:
    """A request that was seen to show the fault, and how to tell whether another reply shows it."""

    runner: RequestRunner
    body: Record
    reply: Recording
    judge: Callable[[Recording], Outcome]
    needed_fields: Collection[str] = ()

    def trial(self) -> Outcome:
        return self.judge(self.runner.send(self.body))


def shrink(failing: FailingRequest, log: Log) -> Exchange:
    """Find the smallest form of a failing request, and keep it and its reply as evidence."""
    replies = [failing.reply]

    def fails(body: Record) -> bool:
        log.doing(f"Shrinking the request: try {work.tries} of at most {shrinker.MOST_TRIES}")
        reply = failing.runner.send(body)
        if failing.judge(reply) is not Outcome.REPRODUCED:
            return False
        replies.append(reply)
        return True

    work = shrinker.Shrinker(failing.runner.api, failing.body, fails, failing.needed_fields)
    try:
        work.run()
    except EngineError as error:
        log.step(f"Shrinking ended early: {error}.")
    body = work.body
    before = shrinker.size(failing.body)
    if shrinker.size(body) < before:
        log.step(f"Shrunk the request from {before:,} to {shrinker.size(body):,} characters.")
    if body != bodies.without_identity(body):
        log.step("The request keeps fields that say who asked, with x for each text. That form was not tried.")
        body = bodies.with_blank_identity(body)
    log.explanation.evidence["smallest_request"] = body
    log.explanation.evidence["smallest_reply"] = {"text": replies[-1].text[:_REPLY_KEPT], "error": replies[-1].error}
    return failing.runner.exchange(body)


def command(loaded: Loaded, exchange: Exchange, settings: Settings, launched: LaunchedServer | None) -> str:
    """The lines of the shell that send a request, after starting the server if Tokenglass did."""
    key_variable = settings.api_key_env if os.environ.get(settings.api_key_env) else None
    request = bodies.curl(loaded.source.removesuffix("/v1"), exchange, key_variable)
    if not launched:
        return request
    wait = f"curl -so /dev/null --retry 300 --retry-delay 1 --retry-connrefused {launched.url}/health"
    return f"{without_secrets(launched.line)} &\n{wait}\n{request}"


def facts(loaded: Loaded, setup: ServerSetup, template: TemplateInUse | None) -> dict[str, Any]:
    """The server's build and set-up, by the names that a report gives them. They hold no text of the user's."""
    described: dict[str, Any] = {"server": loaded.build or _UNTOLD}
    if loaded.context:
        described["server context"] = loaded.context
    if setup.sampling:
        described["server samplers"] = _listing(_notable_samplers(setup.sampling))
    if setup.adapters is not None:
        scales = [f"one at scale {adapter.scale:g}" for adapter in setup.adapters]
        described["server adapters"] = ", ".join(scales) or "none"
    flags = [_flag_without_text(name, value) for name, value in (setup.runtime or {}).items()] + setup.unmatched_flags
    if flags:
        described["server flags"] = " ".join(flags)
    if template:
        described["server template"] = _TEMPLATE_OWNERS[template.owner]
    return described


def _flag_without_text(name: str, value: Any) -> str:
    spec = SPECS[name]
    return spec.as_flag(value) if spec.bounds or spec.choices else f"{spec.flags[0]} {LEFT_OUT}"


def _notable_samplers(sampling: dict[str, Any]) -> dict[str, Any]:
    """The temperature, and whatever differs from Tokenglass's defaults, which turn the other samplers off."""
    return {
        name: value
        for name, value in sampling.items()
        if name == "temperature" or value != (SPECS[name].default if name in SPECS else 0)
    }


def _listing(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {' '.join(value) if isinstance(value, tuple) else value}" for name, value in values.items()
    )
