"""Scoring the server's greedy replies under a local copy of its model."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.answers import Answer, quote
from tokenglass.diagnostics.doctor.endpoint.handles import teacher_forcing
from tokenglass.diagnostics.doctor.endpoint.probe import Inconclusive, Probe, Result
from tokenglass.diagnostics.doctor.endpoint.sample_replies import prose
from tokenglass.engine import Engine, EngineError, InputError, InternalError, Request, Settings

IMPLAUSIBLE = 5.0  # nats behind the likeliest token; another quantisation of one model stays well inside this
_DRIFT = 0.5  # the same, on average over all tokens
_ADVICE = "If the reference is the served model, the server computes, prompts or decodes it wrongly."


@dataclass
class Score:
    prompt_tokens: int
    gaps: list[float]
    implausible: dict[str, Any] | None


def engine(model: str, settings: Settings) -> Engine:
    """On the CPU, so that it cannot share a GPU backend's fault with the server."""
    return Engine(model=model, threads=settings.threads, device="none", watch="off", thinking="off", context=2048)


def is_at_hand(probe: Probe) -> bool:
    """Without --reference, the server's own file is one, if that is on this machine and its prompt can be made here."""
    if not probe.reference and (file := probe.endpoint.file(probe.settings)):
        probe.reference, asked = (
            probe.stack.enter_context(engine(str(file), probe.settings)),
            probe.ask(prompts.CAPITAL),
        )
        with suppress(Inconclusive):
            if score(probe, asked).prompt_tokens == asked.reply.prompt_tokens:
                return True
        probe.reference = None
    return probe.reference is not None


def score(probe: Probe, answer: Answer) -> Score:
    assert probe.reference
    words = sum(len(message.content.split()) for message in answer.messages)
    settings = probe.reference.settings.changed(context=max(2048, 2 * words + 256))
    arguments = Request(answer.messages, settings), answer.whole, answer.stopped, IMPLAUSIBLE
    try:
        return Score(**probe.reference.call(teacher_forcing.follow, *arguments))
    except InternalError:
        raise
    except (InputError, EngineError) as error:
        raise Inconclusive(f"The reference model could not be run: {error}.") from None


def check(probe: Probe) -> Result:
    if not probe.reference:
        raise Inconclusive("Give --reference MODEL.gguf to score the server's replies under a local model.")
    words = min(128 if probe.quick else 1024, (probe.loaded.context or 2048) // 2)
    answers = [*probe.shared(prose), probe.ask(prompts.recall(words))]
    gaps: list[float] = []
    for answer in answers:
        if answer.reasoned:
            raise Inconclusive("The server separates reasoning from the reply, so its tokens cannot be rebuilt.")
        scored, theirs = score(probe, answer), answer.reply.prompt_tokens
        gaps += scored.gaps
        if found := scored.implausible:
            summary = f"Token {found['first_token']} of {quote(answer.whole)} is implausible: {quote(found['token'])}"
            summary += f" where the reference expects {quote(found['expected'])}."
            evidence = {"prompt": answer.messages[-1].content[:200], "reply": answer.whole, **found}
            evidence |= {"prompt_tokens": theirs, "reference_prompt_tokens": scored.prompt_tokens}
            other = theirs and theirs != scored.prompt_tokens
            advice = f"The server's prompt has {theirs} tokens, not {scored.prompt_tokens}: compare the templates."
            return Result("fail", summary, evidence, advice if other else _ADVICE)
    if not gaps:
        raise Inconclusive("The replies hold no token to score.")
    evidence = {"tokens": len(gaps), "mean_nats_behind": round(fmean(gaps), 3)}
    if fmean(gaps) > _DRIFT:
        return Result("warn", "No token is implausible, but many are not the reference's choice.", evidence, _ADVICE)
    return Result("pass", f"All {len(gaps)} tokens of {len(answers)} replies are plausible.", evidence)
