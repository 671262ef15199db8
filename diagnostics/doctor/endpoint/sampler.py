"""Checks that the server honours sampling settings."""

from collections import Counter
from itertools import combinations
from typing import Any, Literal

from tokenglass.diagnostics.doctor.answer import Answer, commands, quote
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.difference import difference
from tokenglass.diagnostics.doctor.result import Inconclusive, Result

_PASS_IT_ON = "Check that the server, and any gateway before it, passes the field to its sampler."

# `greedy` and `seed`
_STORY_TOKENS = 16
_OPENING_CHARACTERS = 30  # replies that share this many at the start have begun alike
_HOT_TEMPERATURE = 1.5
_REPEATED_SEED = 7
_OTHER_SEEDS = (8, 9, 10)
_DRAWS_WITH_ONE_SEED = 4
_LEAST_OPENINGS = 3  # among those draws; with fewer, rounding may be why they differ

# `max_tokens`
_TOKEN_LIMIT = 4
_MOST_CHARACTERS_PER_TOKEN = 16

# `stop`
_STOP_REPLY_TOKENS = 20
_SHORTEST_USABLE_REPLY = 16  # characters
_LONG_STOP_CHARACTERS = 5  # enough to reach across tokens
_UNUSED_STOP = "§never§"

# `penalties`
_PENALTY = 2.0  # the most that OpenAI's API allows
_SAFETY_MARGIN = 1  # nats by which a penalty must exceed a token's lead
_OVERWHELMING_PENALTY = 8  # nats that are taken to exceed a lead which is not known
_LONGEST_FRAGMENT = 2  # characters; a chunk this short may be only a part of a token
_LEAST_MISSED_CHANGES = 2  # before a penalty is called ignored
_Outcome = Literal["unknown", "rejected", "honoured", "ignored"]


def _warm_cache(client: Client, prompt: str) -> None:
    """Send a prompt once, so that the requests to be compared all meet the same cache."""
    client.ask_exactly(prompt, client.settings.changed(max_tokens=1))


def _count_openings(texts: list[str]) -> int:
    """In how many different ways these replies begin."""
    return len({text[:_OPENING_CHARACTERS] for text in texts})


def greedy(client: Client) -> Result:
    """Fails if replies at temperature 0 change with the seed, other than at near ties."""

    def draw(*, seed: int) -> Answer:
        return client.ask(prompts.STORY, max_tokens=_STORY_TOKENS, seed=seed, top_k=0, top_p=1, min_p=0)

    _warm_cache(client, prompts.STORY)
    first = draw(seed=1)
    second = draw(seed=2)
    if first.is_blank and second.is_blank:
        raise Inconclusive("The replies are empty, so they cannot be compared.")
    if difference(first, second) == "none":
        return Result("pass", "At temperature 0, the seed makes no difference.")

    answers = [first, second, draw(seed=3), draw(seed=4)]
    reasons = {difference(one, other) for one, other in combinations(answers, 2)}
    texts = [answer.full_text for answer in answers]
    logprobs_show_sampling = "sampled" in reasons and len(set(texts)) > 2
    all_begin_differently = _count_openings(texts) == len(texts)
    if logprobs_show_sampling or all_begin_differently:
        summary = "At temperature 0, replies change with the seed."
        return Result("fail", summary, {"replies": texts}, _PASS_IT_ON, commands(*answers))
    if reasons <= {"none", "tie"}:
        return Result("pass", "At temperature 0, replies differ only at near ties.", {"replies": texts})
    raise Inconclusive("Greedy replies vary, but nothing shows that sampling is the cause.")


def seed(client: Client) -> Result:
    """Samples at a high temperature. Fails if different seeds all give one reply, or if one seed never repeats one."""
    _warm_cache(client, prompts.STORY)
    first = _sample_story(client, seed=_REPEATED_SEED)
    if all(_sample_story(client, seed=other) == first for other in _OTHER_SEEDS):
        summary = (
            f"At temperature {_HOT_TEMPERATURE}, four seeds give one reply: the seed or the temperature is ignored."
        )
        return Result("fail", summary, {"reply": first}, _PASS_IT_ON)

    texts = [first]
    while len(texts) < _DRAWS_WITH_ONE_SEED:
        text = _sample_story(client, seed=_REPEATED_SEED)
        if text in texts:
            return Result("pass", "The same seed repeats a reply, and another seed changes it.")
        texts.append(text)
    if _count_openings(texts) < _LEAST_OPENINGS:
        raise Inconclusive("Replies with one seed begin alike and then part, as rounding can make them.")
    return Result("fail", "Four requests with one seed gave four different replies.", {"replies": texts}, _PASS_IT_ON)


def _sample_story(client: Client, *, seed: int) -> str:
    """A reply drawn with this seed. Raises Inconclusive if the server refuses the seed, or the reply is of no use."""
    settings = client.settings.changed(max_tokens=_STORY_TOKENS, temperature=_HOT_TEMPERATURE, seed=seed)
    answer = client.ask_exactly(prompts.STORY, settings)
    if answer.reply.prompt and answer.reply.prompt.seed is None:
        raise Inconclusive("The server rejects the seed field.")
    if answer.is_unusable:
        raise Inconclusive("A sampled reply was empty or broken, so replies cannot be compared.")
    return answer.full_text


def max_tokens(client: Client) -> Result:
    """Fails if a reply runs past its token limit. Warns if one is cut there, and does not say so."""
    answer = client.ask_exactly(prompts.SEA, client.settings.changed(max_tokens=_TOKEN_LIMIT))
    text = answer.full_text
    evidence = {"limit": _TOKEN_LIMIT, "reply": text}
    too_many_tokens = (answer.reply.completion_tokens or 0) > _TOKEN_LIMIT + 1
    too_much_text = len(text) > _MOST_CHARACTERS_PER_TOKEN * _TOKEN_LIMIT
    if too_many_tokens or too_much_text:
        return Result("fail", f"A limit of {_TOKEN_LIMIT} tokens gave {quote(text)}.", evidence, _PASS_IT_ON)

    if answer.ended:
        with_more_room = client.ask(prompts.SEA).full_text
        if with_more_room.startswith(text) and with_more_room != text:
            summary = "A reply that the token limit cut is not reported with finish_reason length."
            return Result("warn", summary, evidence, "Clients cannot tell that this reply is incomplete.")
    if answer.ended or answer.reply.error:
        raise Inconclusive("The reply ended before the limit.")
    if not text:
        raise Inconclusive("The reply is empty, so nothing shows where it was cut.")
    return Result("pass", "A reply ends at the token limit, and says so.", evidence)


def stop(client: Client) -> Result:
    """Asks again with stop strings taken from the middle of a reply. Fails if the reply holds one or runs past it."""
    unstopped = _reply_to_take_stops_from(client)
    text = unstopped.text
    second_half = range(len(text) // 2, len(text))
    start = next((index for index in second_half if text[index].isalnum()), -1)
    from_the_middle = text.rstrip()[start:]
    across_tokens = from_the_middle[:_LONG_STOP_CHARACTERS].rstrip()
    inside_a_token = from_the_middle[:1]

    stopped_as_expected = False
    for stop_string, stream in ((across_tokens, True), (across_tokens, False), (inside_a_token, True)):
        expected = text[: text.find(stop_string)]
        stops = (_UNUSED_STOP, stop_string)
        answer = client.ask(unstopped.prompt, stream=stream, max_tokens=_STOP_REPLY_TOKENS, stop=stops)
        received = answer.text
        ran_on = received.startswith(expected) and bool(received[len(expected) :].strip())
        if stop_string in received or (ran_on and difference(unstopped, answer) != "tie"):
            summary = (
                f"With the stop string {quote(stop_string)}, the reply is {quote(received)}, not {quote(expected)}."
            )
            evidence = {"stop": stop_string, "expected": expected, "received": received, "streamed": stream}
            advice = "The server must hold back text that could begin a stop string, and cut before the string."
            return Result("fail", summary, evidence, advice, commands(answer))
        if received.strip() == expected.strip():
            stopped_as_expected = True

    if not stopped_as_expected:
        raise Inconclusive("The replies changed before they reached the stop string.")
    summary = "Replies end just before a stop string, within a token or across several."
    return Result("pass", summary, {"stops": [across_tokens, inside_a_token]})


def _reply_to_take_stops_from(client: Client) -> Answer:
    """A sound reply of several words of ASCII. Raises Inconclusive if no prompt gives one."""
    for prompt in (prompts.COUNT, prompts.SEA, prompts.STORY):
        answer = client.ask(prompt, max_tokens=_STOP_REPLY_TOKENS)
        text = answer.text
        is_plain_words = len(text) >= _SHORTEST_USABLE_REPLY and text.isascii() and " " in text
        if is_plain_words and not answer.finding_kinds and not answer.broken:
            return answer
    raise Inconclusive("The replies that stop strings would be taken from are too short or are damaged.")


def penalties(client: Client) -> Result:
    """Fails if a strong penalty leaves replies unchanged, although they repeat tokens that it must have displaced.

    It only warns if that is so of repeat_penalty alone, on an unknown server: OpenAI's API has no such field.
    """
    outcomes = _try_penalties(client)
    ignored = [name for name, outcome in outcomes.items() if outcome == "ignored"]
    honoured = [name for name, outcome in outcomes.items() if outcome == "honoured"]
    if ignored:
        is_optional = ignored == ["repeat_penalty"] and not client.endpoint.server.is_known
        summary = f"A value of {_PENALTY:g} leaves a repetitive reply unchanged for {', '.join(ignored)}."
        return Result("warn" if is_optional else "fail", summary, outcomes, _PASS_IT_ON)
    if not honoured:
        raise Inconclusive("No penalty changed a reply, but no reply repeated itself enough to say that one should.")

    summary = f"Replies change with {', '.join(honoured)}"
    undecided = [name for name in outcomes if name not in honoured]
    if undecided:
        summary += f"; nothing could be concluded for {', '.join(undecided)}"
    return Result("pass", f"{summary}.", outcomes)


def _try_penalties(client: Client) -> dict[str, _Outcome]:
    """What the server does with each penalty. More prompts are tried for as long as that is unknown for any."""
    outcomes: dict[str, _Outcome] = {"frequency_penalty": "unknown", "presence_penalty": "unknown"}
    if "repeat_penalty" in client.endpoint.server.fields:
        outcomes["repeat_penalty"] = "unknown"
    unpenalised: list[Answer] = []
    for prompt in (prompts.APPLE, prompts.SEA, prompts.STORY):
        undecided = [name for name, outcome in outcomes.items() if outcome == "unknown"]
        if not undecided:
            break
        _warm_cache(client, prompt)
        unpenalised.append(client.ask(prompt))
        for name in undecided:
            outcomes[name] = _try_penalty(client, name, unpenalised)
    return outcomes


def _try_penalty(client: Client, name: str, unpenalised: list[Answer]) -> _Outcome:
    """Ask for the last of these replies again, with a penalty. It has left the earlier ones unchanged."""
    latest = unpenalised[-1]
    penalty: dict[str, Any] = {name: _PENALTY}
    penalised = client.ask(latest.prompt, **penalty)
    field = client.endpoint.server.fields.get(name, name)
    if client.endpoint.refusals.has_refused(field, _PENALTY):
        return "rejected"
    if penalised.full_text != latest.full_text:
        return "honoured"
    missed_changes = sum(_tokens_displaced_by(name, answer) for answer in unpenalised)
    return "ignored" if missed_changes >= _LEAST_MISSED_CHANGES else "unknown"


def _tokens_displaced_by(name: str, answer: Answer) -> int:
    """How many repeated tokens of a reply the penalty of this name would have put behind a new one."""
    prompt = answer.prompt
    occurrences: Counter[str] = Counter()
    displaced = 0
    for token in answer.reply.tokens:
        repeats = occurrences[token.text]
        if name != "frequency_penalty":  # the others apply once, however often a token has occurred
            repeats = min(repeats, 1)
        penalty = _PENALTY * repeats

        new_rivals = [rival for rival in token.top if not occurrences[rival.text] and rival.text not in prompt]
        if token.logprob is not None and new_rivals:
            lead = token.logprob - max(rival.logprob for rival in new_rivals)
            if penalty > lead + _SAFETY_MARGIN:
                displaced += 1
        elif not token.top and len(token.text) > _LONGEST_FRAGMENT and penalty >= _OVERWHELMING_PENALTY:
            displaced += 1
        occurrences[token.text] += 1
    return displaced
