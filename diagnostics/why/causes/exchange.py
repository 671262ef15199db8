"""A server's response breaks its API, or shows that a setting was not obeyed.

The recorded bytes are proof of that, whatever the model wrote. Sending the request again tells whether it is the rule.
"""

from contextlib import suppress
from functools import partial

from tokenglass.diagnostics.compare.reference import SPECIFICATION
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.doctor.endpoint.protocol import CUT_CALLED_WHOLE, calls_a_cut_reply_whole
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Blamed, Cause, RuledOut, Ruling
from tokenglass.diagnostics.why.causes.probe import needs_key
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects import greedy
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.symptom import faults_of_the_exchange
from tokenglass.diagnostics.why.trials import Outcome
from tokenglass.engine.remote.errors import Refused

_TRIES = 3
_FINISH_FIELDS = ("finish_reason", "stop_reason", "done_reason")


def findings_of(inquiry: Inquiry, *kinds: str) -> list[Finding]:
    """Those to be explained. Beside a fault in the text they are only flaws."""
    if inquiry.symptom:
        return []
    return [finding for finding in faults_of_the_exchange(inquiry.subject.recording) if finding.kind in kinds]


def _outcome(finding: Finding, reply: Recording) -> Outcome:
    if any((other.kind, other.field) == (finding.kind, finding.field) for other in reply.findings):
        return Outcome.REPRODUCED
    return Outcome.INCONCLUSIVE if reply.error else Outcome.CLEAN


def send_again(server: ServerReply, finding: Finding) -> tuple[bool, str]:
    """Whether the same fault comes again, and a sentence that says so."""
    runner = server.runner
    has_limit = runner.api.limit(runner.recorded_body) is not None
    body = runner.recorded_body if has_limit else runner.body  # which bounds a reply that the request does not
    errors = 0
    for number in range(1, _TRIES + 1):
        server.log.doing(f"Sending it again: try {number}")
        try:
            reply = runner.send(body)
        except Refused:  # a trial raises only a refused key
            return False, needs_key(server)
        outcome = _outcome(finding, reply)
        if outcome is Outcome.REPRODUCED:
            server.resends.keep_failing(body, reply, partial(_outcome, finding))
            return True, "Sent again, it comes again." if number == 1 else f"It came again at try {number}."
        if outcome is Outcome.INCONCLUSIVE:
            errors += 1
    if errors == _TRIES:
        return False, "Sent again, the request only gives an error."
    return False, f"It did not come again in {_TRIES - errors} more replies."


def _blamed(server: ServerReply, lead: str, findings: list[Finding], *, tried: bool = True) -> Blamed:
    first, *others = findings
    _, account = send_again(server, first)
    server.log.step(account)
    server.log.explanation.evidence["findings"] = [vars(finding) for finding in findings]
    summary = f"{lead} {account} {first.message}"
    flaws = [other.message for other in others]
    advice = f"{first.cause} {REPORT_IT}"
    return Blamed("server", summary, advice, first.field, basis=SPECIFICATION, tried=tried, flaws=flaws)


def _test_protocol(inquiry: Inquiry) -> Ruling | None:
    server = inquiry.subject
    if not isinstance(server, ServerReply) or inquiry.symptom:
        return None
    violations = findings_of(inquiry, "protocol_violation")
    done = server.recording.done
    hides_cuts = _hides_cuts(server) if done and done.maybe_cut else None
    if hides_cuts is False and not server.recording.calls:  # then the reply did end by itself, on its last token
        violations = [finding for finding in violations if finding.field not in _FINISH_FIELDS]
    if violations:
        blamed = _blamed(server, f"The server's response breaks the rules of {server.runner.api.name}.", violations)
        if hides_cuts:
            blamed.flaws.append(f"{CUT_CALLED_WHOLE}: with more room, it goes on.")
        return blamed
    if hides_cuts:
        summary = (
            "The server calls a reply whole even when its token limit has cut it: the same request goes on if it is "
            "given more room. The recorded reply was probably cut too."
        )
        advice = f"Raise the limit, or the server's context. {REPORT_IT}"
        return Blamed("server", summary, advice, "finish_reason", basis=SPECIFICATION)
    if hides_cuts is False:
        return RuledOut("The server does report a reply that it cuts, so this one ended by itself.")
    return None


def _hides_cuts(server: ServerReply) -> bool | None:
    server.log.doing("Checking how the server reports a reply that it cuts")
    runner = server.runner
    body = greedy.greedy_body(server.endpoint.server, runner)
    with suppress(Refused):
        return calls_a_cut_reply_whole(lambda limit: runner.send(runner.limited(body, limit)))
    return None


def _test_settings(inquiry: Inquiry) -> Ruling | None:
    server = inquiry.subject
    ignored = findings_of(inquiry, "ignored_setting")
    if not isinstance(server, ServerReply) or not ignored:
        return None
    field = ignored[0].field
    kind_of_server = server.endpoint.server
    if field == "tool_choice" and field in kind_of_server.ignored_settings(server.recording.request.settings):
        summary = f"{kind_of_server.name} has no tool_choice. {ignored[0].message}"
        return Blamed(
            "server", summary, "Ask for the call in the prompt, or use a server that has.", field, tried=False
        )
    # A template that leaves the tools out is the likelier cause of a missing call, so that one goes first.
    return _blamed(server, f"The server does not obey `{field}`.", ignored, tried=field != "tool_choice")


PROTOCOL = Cause("protocol", "the form of the response", _test_protocol)
SETTINGS = Cause("ignored_setting", "the request's settings", _test_settings)
