"""A proxy that makes a healthy server commit a failure.

A fault is `fault(body, forward)`: it returns the JSON objects of a reply, which `forward(body)` gets from the server.
"""

import json
import re
from functools import partial
from itertools import count

import httpx

from support.server import DONE, Response, event, serve


class Upstream:
    """Sends requests to the healthy server. It remembers each answer, so that the faults share the server's work."""

    def __init__(self, url):
        self.url = url
        self._answers = {}
        # llama-server may close a kept connection just as it is reused.
        no_keep_alive = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(base_url=url, timeout=300, trust_env=False, limits=no_keep_alive)

    def __call__(self, path, body):
        key = (path, json.dumps(body, sort_keys=True))
        if key not in self._answers:
            method = "POST" if body else "GET"
            self._answers[key] = self._client.request(method, path, json=body)
        return self._answers[key]


class _UpstreamError(Exception):
    """Carries the server's own error past the fault, to the client."""

    def __init__(self, response):
        super().__init__(response)
        self.response = response


def _is_stream(body):
    return bool(body and body.get("stream"))


def _forward(upstream, path, body):
    """Sends a request to the server, and returns the JSON objects of its reply."""
    answer = upstream(path, body)
    if not answer.is_success:
        raise _UpstreamError(Response(answer.json(), answer.status_code))
    if not _is_stream(body):
        return [answer.json()]
    lines = answer.text.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def proxy(upstream, fault):
    """Runs a server, for the length of a `with` block, that passes completions and embeddings through `fault`."""

    def respond(path, body):
        forward = partial(_forward, upstream, path)
        handle = fault if path.endswith(("completions", "embeddings")) else healthy
        try:
            records = handle(body, forward)
        except _UpstreamError as error:
            return error.response
        if isinstance(records, Response):
            return records
        if _is_stream(body):
            return [*map(event, records), DONE]
        return records[0]

    return serve(respond)


def healthy(body, forward):
    return forward(body)


def _choices(records):
    for record in records:
        yield from record["choices"]


def _without(body, *fields):
    return {field: value for field, value in body.items() if field not in fields}


def _prompt(body):
    return body["messages"][-1]["content"]


def _with_prompt(body, text):
    return {**body, "messages": [{"role": "user", "content": text}]}


def rewriting(change, when=lambda body: True):
    """A fault that passes the text of each chunk through `change`, in the requests for which `when(body)` holds."""

    def fault(body, forward):
        records = forward(body)
        if not when(body):
            return records
        for choice in _choices(records):
            message = choice.get("delta", choice.get("message"))
            if message.get("content"):
                message["content"] = change(message["content"])
        return records

    return fault


def plain(fault, usage=True):
    """The same fault in a server with no grammars and no logprobs, and perhaps no token counts."""

    def stripped(body, forward):
        records = fault(_without(body, "grammar"), forward)
        for choice in _choices(records):
            choice.pop("logprobs", None)
        if usage:
            return records
        return [{"choices": record["choices"]} for record in records]

    return stripped


def ignoring(*fields):
    """A fault that drops these fields from each request."""

    def fault(body, forward):
        return forward(_without(body, *fields))

    return fault


def reseeding(**overrides):
    """A fault that gives each request a new seed, and these other values."""
    seeds = count(100)

    def fault(body, forward):
        seed = next(seeds)
        return forward({**body, "seed": seed, **overrides})

    return fault


def _repeat_one_word(_text):
    return " again"


def looping_past(words):
    """A fault that loops on a prompt of more than this many words."""
    return rewriting(_repeat_one_word, when=lambda body: len(_prompt(body).split()) > words)


def looping_after(requests):
    """A fault that loops once it has served this many requests."""
    request_numbers = count()
    return rewriting(_repeat_one_word, when=lambda body: next(request_numbers) >= requests)


def lagging():
    """A fault that answers the request before this one. The first request gets its own answer."""
    bodies = []

    def fault(body, forward):
        previous_body = bodies[-1] if bodies else body
        bodies.append(body)
        return forward(previous_body)

    return fault


def truncating(words, keep="end", hide=False):
    """A fault that keeps only so many words of the prompt. With `hide`, the usage is that of a whole prompt."""

    def fault(body, forward):
        all_words = _prompt(body).split(" ")
        kept_words = all_words[-words:] if keep == "end" else all_words[:words]
        records = forward(_with_prompt(body, " ".join(kept_words)))
        for record in records:
            if hide and "usage" in record:
                record["usage"]["prompt_tokens"] = 30 + round(1.2 * len(all_words))
        return records

    return fault


def small_batch(words):
    """A fault that refuses to embed a text of more than this many words."""

    def fault(body, forward):
        if any(len(text.split()) > words for text in body["input"]):
            return Response({"error": {"message": "More tokens than batch size"}}, status=500)
        return forward(body)

    return fault


def cutting_input(words):
    """A fault that silently embeds only the first words of each text."""

    def fault(body, forward):
        texts = [" ".join(text.split()[:words]) for text in body["input"]]
        return forward({**body, "input": texts})

    return fault


split_character = rewriting(lambda text: re.sub("[埼🦙]", "\ufffd", text))
dropped_character = rewriting(lambda text: re.sub("[埼🦙]", "", text))
marker_leak = rewriting(lambda text: text.replace(" ", "Ġ").replace("\n", "Ċ"))
mojibake = rewriting(lambda text: text.encode().decode("latin-1"))
