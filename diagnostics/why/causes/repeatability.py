"""A request counts on its seed, its temperature of 0 or a penalty, and the server does not apply that.

No single reply can show it.
"""

from tokenglass.diagnostics.detectors.reply.call_loop import signature
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.causes.probe import probe
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects import greedy
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.trials import is_greedy, is_set
from tokenglass.engine.remote import samplers
from tokenglass.engine.remote.apis.api import Record

_TOKENS = 16  # rounding seldom parts two replies so early
_MOST_SENDS = 5
_SAME_IN_A_ROW = 3
_LEAST_VARIANTS = 3  # a cache alone can give two: one before it is filled, and one after
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repeat_penalty": 1}  # each with its neutral value
_PASS_IT_ON = f"Check that any gateway passes the field on. {REPORT_IT}"


@probe
def _test_seed(server: ServerReply, inquiry: Inquiry) -> Ruling | None:
    if inquiry.symptom:
        return None
    runner = server.runner
    if is_greedy(runner.requested):
        body = runner.limited(greedy.greedy_body(server.endpoint.server, runner), _TOKENS)
        bodies = [_with_seed(server, body, seed) for seed in range(1, _MOST_SENDS + 1)]
        return _judge(server, "temperature", "At temperature 0", bodies)
    if _has_a_seed(server):
        return _judge(server, "seed", "With one seed", [runner.limited(runner.recorded_body, _TOKENS)] * _MOST_SENDS)
    return None


def _has_a_seed(server: ServerReply) -> bool:
    """Tokenglass gives its own requests a random one, which nobody counts on."""
    seed = server.recording.request.settings.seed
    was_sent = server.runner.api.sampling(server.runner.recorded_body).get("seed") == seed
    return server.runner.api.takes_seed and seed is not None and seed >= 0 and was_sent


def _with_seed(server: ServerReply, body: Record, seed: int) -> Record:
    """Another seed, if the request has one. Otherwise none, as it was."""
    api = server.runner.api
    had_one = "seed" in api.sampling(server.runner.recorded_body)
    return samplers.with_field(api, body, "seed", seed if had_one else None)


def _judge(server: ServerReply, setting: str, condition: str, bodies: list[Record]) -> Ruling:
    """Send these requests, which must all give one reply."""
    replies: list[object] = []
    for body in bodies:
        server.log.doing(f"Checking that the server applies the {setting}")
        reply = server.runner.send(server.runner.uncached(body))
        if reply.error:
            return NotTested(f"{condition}, the request gives an error now.")
        replies.append((reply.text, signature(reply.calls)))
        if len(set(replies)) < _LEAST_VARIANTS and replies[-_SAME_IN_A_ROW:] == [replies[-1]] * _SAME_IN_A_ROW:
            return RuledOut(f"{condition}, the request gives the same reply {_SAME_IN_A_ROW} times in a row.")
    account = f"{condition}, {len(replies)} sends of the request gave {len(set(replies))} different replies."
    if len(set(replies)) < _LEAST_VARIANTS:
        return NotTested(f"{account} Rounding can do that.")
    summary = f"The server's replies do not repeat. {account} It ignores the {setting}, or its arithmetic varies."
    return Blamed("server", summary, _PASS_IT_ON, setting)


@probe
def _test_penalties(server: ServerReply, inquiry: Inquiry) -> Ruling | None:
    asked = [name for name, off in _PENALTIES.items() if is_set(server.runner.requested, name, off)]
    if inquiry.symptom or not asked:
        return None
    server.log.doing("Checking that the server applies penalties")
    (result,) = server.examine(["sampler.penalties"])
    ignored = [name for name in asked if result.evidence.get(name) == "ignored"]
    if ignored:
        return Blamed("server", f"The server does not obey {ignored[0]}. {result.summary}", _PASS_IT_ON, ignored[0])
    if all(result.evidence.get(name) == "honoured" for name in asked):
        return RuledOut(f"The doctor's own replies change with {' and '.join(asked)}.")
    return NotTested("The doctor's own replies did not show whether a penalty is applied.")


SEED = Cause("seed", "the server's use of the seed and the temperature", _test_seed)
PENALTIES = Cause("penalties", "the server's use of penalties", _test_penalties)
