"""The conversation is longer than any that the model was trained on."""

from tokenglass.configs import Settings
from tokenglass.configs.schema import context_stretch
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.inquiry import Effect, Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.subjects.shrinker import without_middle
from tokenglass.diagnostics.why.subjects.subject import Subject
from tokenglass.diagnostics.why.symptom import token_count
from tokenglass.diagnostics.why.trials import Change

_SHARE_FOR_THE_PROMPT = 0.5  # of the trained length, in a trial
_SHORTEST_TEXT = 48  # characters
_ADVICE = "Lower the context (-c) so that old turns leave it, or shorten the conversation."


def test(inquiry: Inquiry) -> Ruling | None:
    subject = inquiry.subject
    limit = _limit(subject)
    prompt_tokens = subject.prompt_tokens
    if not inquiry.symptom or not limit or not prompt_tokens:
        return None
    if prompt_tokens + token_count(subject.recording) <= limit:
        return None
    fact = f"The conversation runs past the {limit:,} tokens that the model was trained on."
    share = _SHARE_FOR_THE_PROMPT * limit / prompt_tokens
    if share >= 1:
        return NotTested(f"{fact} It is the reply that is long, so a shorter prompt would show nothing.")

    def shorten(text: str) -> str:
        return without_middle(text, max(_SHORTEST_TEXT, round(share * len(text))))

    experiment = inquiry.test(Change("with its texts shortened to fit", rewrite=shorten))
    if experiment.effect is Effect.CURES:
        return Blamed("prompt", f"{fact} {experiment.account}", _ADVICE, "context")
    did_fit = all((trial.reply.prompt_tokens or limit) < limit for trial in experiment.trials)
    if experiment.effect is Effect.PERSISTS and did_fit:
        return RuledOut(experiment.account, flaws=[fact])
    summary = f"{fact} That can cause the {inquiry.symptom}."
    return Blamed("prompt", summary, _ADVICE, "context", tried=False)


def _limit(subject: Subject) -> int | None:
    """The trained length, stretched as far as the RoPE settings ask."""
    trained = subject.loaded.trained_context if isinstance(subject, ServerReply) else None
    if not isinstance(subject.file, str):
        trained = subject.file.header.get("context_length")
    if not trained:
        return None
    rope = {name: value for name, value in subject.runtime.items() if name.startswith("rope_")}
    return round(trained * max(1, context_stretch(Settings(**rope))))


CAUSE = Cause("trained_length", "the conversation's length", test)
