"""Checks that what the model wrote is what arrives.

A model may write anything, so damage fails a check only when something shows that the server did it.
"""

from typing import NamedTuple

from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import KINDS, Finding
from tokenglass.diagnostics.doctor.answer import Answer, commands, quote
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.difference import difference
from tokenglass.diagnostics.doctor.endpoint.reference import UNSURE
from tokenglass.diagnostics.doctor.endpoint.sample_replies import SampleCopy, multilingual_copies, prose_replies
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.engine.events import Token

_HOLD_BYTES_BACK = "The server must keep a token's bytes until they make a whole character, and never delete them."
_FIND_THE_TEXT = (
    "Check the server's chat template, stop strings and log. `tokenglass doctor -m FILE` checks the model by itself."
)
_TRY_A_STRONGER_MODEL = "Try a stronger model on this server."

_KINDS_WITH_THEIR_OWN_CHECK = {name for name, kind in KINDS.items() if kind.explains_lost_characters}
_MOST_SURPLUS_TOKENS = 2  # that a server may count beyond those of the text that it sent


def short_replies(client: Client) -> Result:
    """Warns if a short, easy prompt gets an empty reply, a loop or gibberish. Fails if every prompt gets no text."""
    answers = client.shared(prose_replies)
    if all(map(_is_empty, answers)):
        # A weak model may end its turn at once on every question, and still follow a pattern.
        with_pattern = [*answers, client.ask(prompts.echo(prompts.SEA))]
        if all(map(_is_empty, with_pattern)):
            summary = f"All of {len(with_pattern)} short prompts get an empty reply."
            evidence = {"completion_tokens": [answer.reply.completion_tokens for answer in with_pattern]}
            return Result("fail", summary, evidence, _FIND_THE_TEXT, commands(answers[0]))
    bad = [answer for answer in answers if answer.is_unusable]
    if not bad:
        return Result("pass", f"{len(answers)} short prompts give replies with no loop or gibberish.")
    summary = f"{len(bad)} of {len(answers)} short prompts give an empty or broken reply: {quote(bad[0].full_text)}."
    return Result("warn", summary, {"replies": [answer.full_text for answer in bad]}, UNSURE)


def _is_empty(answer: Answer) -> bool:
    """Whether a reply has no text, and no error that would say why."""
    return answer.is_blank and not answer.reply.error


def split_characters(client: Client) -> Result:
    """Fails if the server turns characters into U+FFFD, or ends its chunks inside a character.

    It only warns if the model may have written the U+FFFD, or if chunks end between the halves of a surrogate pair.
    """
    copies = client.shared(multilingual_copies)
    damaged = [
        copy
        for copy in copies
        if "\ufffd" in copy.text and "mojibake" not in copy.answer.finding_kinds and not copy.model_wrote_invalid_bytes
    ]
    cut_short = _first_chunk_cut_short(copies)
    if damaged or not cut_short:
        return _judge_damage(client, damaged, "Characters arrive as U+FFFD", _HOLD_BYTES_BACK)

    answer, chunk = cut_short
    evidence = {"raw": chunk.raw}
    advice = f"Tokenglass joins them, but other clients may show U+FFFD. {_HOLD_BYTES_BACK}"
    is_high_surrogate = "eda0" <= chunk.pending <= "edb0"  # the bytes of U+D800 to U+DBFF, in hex
    if is_high_surrogate:  # that is valid JSON, which only some clients mishandle
        return Result("warn", "Chunks end inside a character, as surrogate halves.", evidence, advice)
    return Result("fail", "Chunks end inside a character, as invalid UTF-8.", evidence, advice, commands(answer))


def _first_chunk_cut_short(copies: list[SampleCopy]) -> tuple[Answer, Token] | None:
    """The first chunk that ends inside a character, after its reply. A reply's last chunk does not count."""
    for copy in copies:
        for token in copy.answer.reply.tokens[:-1]:
            if token.pending:
                return copy.answer, token
    return None


def mojibake(client: Client) -> Result:
    """Fails if the server reads UTF-8 in another encoding. It only warns if the model may have written the text so."""
    damaged = [copy for copy in client.shared(multilingual_copies) if "mojibake" in copy.answer.finding_kinds]
    return _judge_damage(
        client, damaged, "UTF-8 is read in another encoding", "Decode the tokens' bytes as UTF-8, once."
    )


def _judge_damage(client: Client, damaged: list[SampleCopy], fault: str, advice: str) -> Result:
    """The result for copies that show a fault.

    Without proof, one damaged sample could be the model's doing, unless it took the tokens of a whole copy. Two
    damaged samples are not.
    """
    proven = [copy for copy in damaged if copy.proof]
    if proven:
        return _failure(proven[0], fault, advice)
    suspects = [copy for copy in damaged if copy.attempted and copy.missing]
    if not suspects:
        return _intact(client)
    if _several_samples(suspects) or any(_took_tokens_of_whole_copy(client, copy) for copy in suspects):
        return _failure(suspects[0], fault, advice)
    summary = f"{fault} in one reply, {quote(suspects[0].text)}, but the model may have written that."
    return Result("warn", summary, suspects[0].evidence(), _TRY_A_STRONGER_MODEL)


def _several_samples(copies: list[SampleCopy]) -> bool:
    return len({copy.sample for copy in copies}) > 1


def _took_tokens_of_whole_copy(client: Client, copy: SampleCopy) -> bool:
    return copy.has_only_gaps and _surplus_tokens(client, copy.answer, copy.sample) == 0


def _failure(copy: SampleCopy, fault: str, advice: str) -> Result:
    summary = f"{fault}: {quote(copy.sample)} came as {quote(copy.text)}"
    if copy.proof:
        summary += f", though {copy.proof}"
    return Result("fail", f"{summary}.", copy.evidence(), advice, commands(copy.answer))


def _intact(client: Client) -> Result:
    """The result when no copy shows a fault. It is a pass only if some copy arrived whole."""
    copies = client.shared(multilingual_copies)
    whole = [copy for copy in copies if not copy.missing]
    if whole:
        evidence = {"whole": len(whole), "replies": len(copies), "forced": copies[0].forced}
        return Result("pass", f"{len(whole)} of {len(copies)} multilingual copies arrived whole.", evidence)
    if any(copy.proof for copy in copies):
        raise Inconclusive("No multilingual text came back whole; another fault damages all of it.")
    raise Inconclusive("No multilingual text came back whole; the model may be too weak to copy it.")


def dropped_characters(client: Client) -> Result:
    """Fails if characters or spaces that the model wrote never arrive.

    It only warns if copies of several samples have gaps, and nothing shows whether the model left them.
    """
    copies = [
        copy
        for copy in client.shared(multilingual_copies)
        if copy.answer.finding_kinds.isdisjoint(_KINDS_WITH_THEIR_OWN_CHECK) and "\ufffd" not in copy.text
    ]
    proven = [copy for copy in copies if copy.proof]
    if proven:
        return _failure(proven[0], "Characters are lost or altered", _HOLD_BYTES_BACK)
    missing_spaces = _judge_findings(client.shared(prose_replies), "missing_spaces")
    if missing_spaces:
        return missing_spaces

    with_gaps = [copy for copy in copies if copy.missing and copy.has_only_gaps]
    for copy in with_gaps:
        surplus = _surplus_tokens(client, copy.answer, copy.text)
        if surplus is not None and surplus > _MOST_SURPLUS_TOKENS:
            summary = (
                f"Characters are lost: {quote(copy.sample)} came as {quote(copy.text)}, "
                f"which is {surplus} tokens fewer than the server says it generated."
            )
            evidence = {**copy.evidence(), "unseen_tokens": surplus}
            return Result("fail", summary, evidence, _HOLD_BYTES_BACK, commands(copy.answer))
    if _several_samples(with_gaps):
        summary = f"Copies have gaps, as in {quote(with_gaps[0].text)}; nothing shows whether the model left them."
        return Result("warn", summary, with_gaps[0].evidence(), _TRY_A_STRONGER_MODEL)
    return _intact(client)


def _surplus_tokens(client: Client, answer: Answer, text: str) -> int | None:
    """How many tokens a reply took beyond those of `text` and an end token. None if that cannot be told.

    The server is made to count the text as one more line of a prompt, where the newline stands for the end token.
    """
    generated = answer.reply.completion_tokens
    if not generated or answer.has_reasoning or not answer.ended:
        return None
    one_token = client.settings.changed(max_tokens=1)
    without_text = client.ask_exactly("A\nA", one_token).reply.prompt_tokens
    with_text = client.ask_exactly(f"A\nA\n{text}", one_token).reply.prompt_tokens
    if not without_text or not with_text:
        return None
    text_tokens = with_text - without_text
    if text_tokens < len(text.split()):  # a true count has at least a token for each word
        return None
    return generated - text_tokens


def markers(client: Client) -> Result:
    """Fails if a reply has a vocabulary's markers, such as Ġ for a space."""
    answers = _all_answers(client)
    return _judge_findings(answers, "marker_leak", always_the_server=True) or _free_of(answers, "vocabulary markers")


def special_tokens(client: Client) -> Result:
    """Fails if the server lets control tokens into replies. It only warns if the model may have spelt one out."""
    answers = _all_answers(client)
    return _judge_findings(answers, "special_token_leak") or _free_of(answers, "control tokens")


def _all_answers(client: Client) -> list[Answer]:
    prose = client.shared(prose_replies)
    copies = client.shared(multilingual_copies)
    return prose + [copy.answer for copy in copies]


def _free_of(answers: list[Answer], what: str) -> Result:
    """The pass for replies in which something was not found, unless they are all empty."""
    count = len([answer for answer in answers if not answer.is_blank])
    if not count:
        raise Inconclusive("Every reply was empty.")
    return Result("pass", f"No {what} in {count} replies.", {"replies": count})


def _judge_findings(answers: list[Answer], kind: str, *, always_the_server: bool = False) -> Result | None:
    """The result for replies that have a finding of this kind. None if no reply has one.

    A model may write anything once, so that is a warning. The server is to blame if the finding is in the replies to
    different prompts, or if the logprobs do not spell it.
    """
    affected: list[tuple[Answer, Finding]] = []
    for answer in answers:
        finding = _first_finding(answer, kind)
        if finding:
            affected.append((answer, finding))
    if not affected:
        return None

    several_prompts = len({answer.messages[-1] for answer, _ in affected}) > 1
    answer, finding = affected[0]
    faulty_bytes = answer.full_text[finding.start : finding.end].encode()
    not_in_logprobs = bool(answer.logprob_bytes) and faulty_bytes not in answer.logprob_bytes
    certain = always_the_server or several_prompts or not_in_logprobs
    evidence = {"reply": answer.full_text, "affected": len(affected), "replies": len(answers)}
    return Result("fail" if certain else "warn", finding.message, evidence, finding.cause, commands(answer))


def _first_finding(answer: Answer, kind: str) -> Finding | None:
    loaded = answer.reply.loaded
    findings = scan_text(answer.full_text, loaded.special_tokens if loaded else [])
    return next((finding for finding in findings if finding.kind == kind), None)


class _BothModes(NamedTuple):
    """The replies to one request."""

    streamed: Answer
    unstreamed: Answer

    @property
    def agree(self) -> bool:
        return difference(self.streamed, self.unstreamed) in ("none", "tie")


def stream(client: Client) -> Result:
    """Fails if one request gives different text streamed and unstreamed, and neither a near tie nor chance is why."""
    disagreement = _disagreement_in_copies(client.shared(multilingual_copies))
    questions = [prompts.COLOURS] if client.quick else [prompts.COLOURS, prompts.SEA]
    has_text = False
    for question in questions:
        unstreamed = client.ask(question, stream=False)
        streamed = client.ask(question)
        if not streamed.is_blank or not unstreamed.is_blank:
            has_text = True
        if not disagreement and not _BothModes(streamed, unstreamed).agree:
            disagreement = _confirm_disagreement(client, question, streamed)
    if not disagreement and not has_text:
        raise Inconclusive("The replies are empty, so the modes cannot be compared.")
    if not disagreement:
        return Result("pass", "Streamed and unstreamed replies agree.")

    texts = {"streamed": disagreement.streamed.full_text, "unstreamed": disagreement.unstreamed.full_text}
    summary = f"One request gives {quote(texts['streamed'])} streamed and {quote(texts['unstreamed'])} unstreamed."
    advice = "The two modes assemble text differently; compare the chunks in a trace with the unstreamed reply."
    return Result("fail", summary, texts, advice, commands(*disagreement))


def _disagreement_in_copies(copies: list[SampleCopy]) -> _BothModes | None:
    """The first copy that is proven to be damaged, and that reads differently in the other mode."""
    proven = [copy for copy in copies if copy.proof]
    pairs = [_BothModes(copy.answer, copy.other_mode) for copy in proven if copy.streamed]
    pairs += [_BothModes(copy.other_mode, copy.answer) for copy in proven if not copy.streamed]
    return next((pair for pair in pairs if difference(pair.streamed, pair.unstreamed) != "none"), None)


def _confirm_disagreement(client: Client, question: str, streamed: Answer) -> _BothModes | None:
    """Ask unstreamed again, to meet the cache that the streamed request met. None if the two modes then agree."""
    unstreamed = client.ask(question, stream=False)
    pair = _BothModes(streamed, unstreamed)
    if pair.agree:
        return None

    def repeats(answer: Answer, *, stream: bool) -> bool:
        return client.ask(question, stream=stream).full_text == answer.full_text

    if not repeats(streamed, stream=True) or not repeats(unstreamed, stream=False):
        raise Inconclusive("Greedy replies differ from one request to the next, so the modes cannot be compared.")
    if (streamed.broken and unstreamed.broken) or streamed.reply.error or unstreamed.reply.error:
        raise Inconclusive("The replies are broken, so the modes cannot be compared.")
    return pair
