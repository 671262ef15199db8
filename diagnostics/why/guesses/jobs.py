"""The worker's job of finding a reply's guesses with the model at hand."""

from functools import partial

import numpy as np

from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.why.guesses.claims import Passage, find_claims
from tokenglass.diagnostics.why.guesses.continuations import Continuations
from tokenglass.diagnostics.why.guesses.doubt import Doubt, find_doubts, is_scored
from tokenglass.diagnostics.why.guesses.guess import Guess
from tokenglass.diagnostics.why.guesses.precision import Place, judge
from tokenglass.diagnostics.why.guesses.scores import ScoredToken
from tokenglass.engine import EngineError, Request, tiles
from tokenglass.engine.events import Alternative
from tokenglass.engine.markers import THINK
from tokenglass.engine.text.decoder import StreamDecoder
from tokenglass.engine.text.parser import opener
from tokenglass.engine.text.prompt import Prompter
from tokenglass.engine.worker.lab import Lab, Vocab
from tokenglass.engine.worker.sequence import Sequence, likeliest

_ALTERNATIVES = 10  # as many as a trace records
_ROOM_FOR_DRAWS = 32  # tokens


def is_name(vocab: Vocab, word: str) -> bool:
    """Whether a word is commoner with its capital than without.

    A tokenizer gives the commoner spelling fewer tokens, or an earlier one: " Paris" has its own, and " paris" has not.
    """

    def rarity(spelling: str) -> tuple[int, int]:
        ids = vocab.continuation(f" {spelling}")
        return len(ids), max(ids)

    is_initial = "." in word
    return is_initial or (len(word) > 1 and rarity(word) < rarity(word.lower()))


def find_guesses(
    lab: Lab, request: Request, passage: Passage, tokens: list[ScoredToken], reference: str | None, original: str | None
) -> list[Guess] | None:
    """Find the guesses, finish their rivals and draw them anew. None if the reply's context cannot be rebuilt here."""
    settings = request.settings
    vocab = lab.model(settings).vocab
    name_test = partial(is_name, vocab)
    claims = find_claims(passage, name_test)
    if not claims:
        return []
    rescored = not all(is_scored(claim, tokens) for claim in claims)
    if request.prompt_ids:
        prompt = request.prompt_ids
    else:
        spelt = _spell_served_reply(lab, request, passage, None if rescored else tokens)
        if not spelt:
            return None
        prompt, tokens = spelt
    tokens = [token for token in tokens if token.start < claims[-1].end]
    if not rescored and not find_doubts(passage, tokens, name_test):
        return []  # without a prefill

    settings = lab.sized_for(settings, len(prompt) + len(_ids_of(tokens)) + _ROOM_FOR_DRAWS)
    places = []
    with lab.sequence(settings) as sequence:
        for start, end in tiles.spans(prompt, sequence.batch, end=len(prompt) - 1):
            lab.progress("Reading the prompt", start, len(prompt))
            sequence.decode(prompt[start:end], outputs=0)
        if rescored:
            _score(lab, sequence, prompt, tokens)
        doubts = find_doubts(passage, tokens, name_test)
        for done, doubt in enumerate(doubts):
            lab.progress("Drawing the doubtful words again", done, len(doubts))
            context = prompt + _ids_of(tokens[: tokens.index(doubt.tokens[0])])
            place = _examine(sequence, context, doubt, with_first_choices=bool(reference or original))
            if place:
                place.guess.rescored = rescored
                places.append(place)
    if places:
        judge(lab, settings, places, reference, original)
    return [place.guess for place in places]


def _ids_of(tokens: list[ScoredToken]) -> list[int]:
    ids = []
    for token in tokens:
        ids += token.ids
    return ids


def _examine(sequence: Sequence, context: list[int], doubt: Doubt, *, with_first_choices: bool) -> Place | None:
    """Finish a doubt's rivals and draw it anew. None if its rivals prove to be the same fact."""
    continuations = Continuations(sequence, context, doubt)
    continuations.complete_rivals()
    if not doubt.is_guess:
        return None
    guess = doubt.guess()
    guess.draws = continuations.draw()
    if guess.draws:
        guess.agreeing_draws = sum(map(doubt.is_same_fact, guess.draws))
    ids = _ids_of(doubt.tokens)
    first_choices = []
    if with_first_choices:
        first_choices = [int(continuations.logprobs(ids[:length]).argmax()) for length in range(len(ids))]
    return Place(guess, doubt, context, ids, first_choices)


def _spell_served_reply(
    lab: Lab, request: Request, passage: Passage, chunks: list[ScoredToken] | None
) -> tuple[list[int], list[ScoredToken]] | None:
    """The ids of a server's prompt, and its reply as its scored `chunks` or else as the tokenizer splits it.

    None if the model was given something that is not known here.
    """
    model = lab.model(request.settings)
    vocab = model.vocab
    reasoning_start, reasoning_end = THINK
    uses_think_markers = reasoning_end in str(model.header.metadata.get("tokenizer.chat_template"))
    if request.images or (passage.has_field_reasoning and not uses_think_markers):
        return None

    request = request.advised(lab.advice(request.settings).values)
    rendered = Prompter(vocab, model.header.metadata).build(request.with_system(), request.settings)
    prompt = list(rendered.ids)
    start = passage.prefix_length
    prefix = passage.text[:start]
    if not rendered.text.endswith(prefix):
        prompt += vocab.continuation(prefix)
    if not prefix and passage.text.startswith(reasoning_start) and opener(rendered.text):
        start = len(reasoning_start)  # the template wrote it

    if chunks is None:
        return prompt, _tokenised(vocab, passage.text, start)
    for token in chunks:
        token.ids = vocab.continuation(passage.text[start : token.end])
        token.others = [other._replace(id=_only_id(vocab, other.text)) for other in token.others]
        start = max(start, token.end)
    return prompt, chunks


def _only_id(vocab: Vocab, text: str) -> int | None:
    """The token that spells all of a text, if there is one."""
    ids = vocab.continuation(text.encode(errors="replace").decode())
    return ids[0] if len(ids) == 1 else None


def _tokenised(vocab: Vocab, text: str, start: int) -> list[ScoredToken]:
    """The tokens of `text[start:]`, as yet without scores. They stop where they no longer spell the text."""
    decoder = StreamDecoder()
    tokens = []
    for token in vocab.continuation(text[start:]):
        spelt = decoder.push(vocab.bytes_of(token))
        if not text.startswith(spelt, start):
            break
        decoded = start + len(spelt)
        end = decoded + 1 if decoder.pending else decoded
        tokens.append(ScoredToken(start, end, [token], logprob=None, others=[]))
        start = decoded
    return tokens


def _score(lab: Lab, sequence: Sequence, prompt: list[int], tokens: list[ScoredToken]) -> None:
    """Give tokens their scores, by teacher forcing. The cache holds all of the prompt but its last token."""
    ids = prompt + _ids_of(tokens)
    first = len(prompt) - 1
    for step in forcing.steps(ids, sequence.most_outputs, start=first, end=len(ids) - 1):
        lab.progress("Scoring the reply", step.start - first, len(tokens))
        for position, logprobs in forcing.run(sequence, [step]):
            if np.isnan(logprobs[0]):
                raise EngineError("the model's logits are not finite")
            token = tokens[position - first]
            token.logprob = float(logprobs[token.ids[0]])
            token.others = []
            for other in likeliest(logprobs, _ALTERNATIVES).tolist():
                if other not in token.ids:
                    text = sequence.vocab.bytes_of(other).decode(errors="backslashreplace")
                    token.others.append(Alternative(other, text, float(logprobs[other])))
