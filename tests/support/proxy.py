"""A proxy that makes a healthy server commit a failure.

A fault is `fault(body, forward)`: it returns the JSON objects of a reply, which `forward(body)` gets from the server.
"""

import json
import re
from itertools import count

import httpx

from support.server import DONE, Response, event, serve


class Upstream:
    """Remembers each answer, so that the faults share the server's work."""

    def __init__(self, url):
        self.url, self._answers = url, {}
        unkept = httpx.Limits(max_keepalive_connections=0)  # llama-server may close a kept one just as it is reused
        self._client = httpx.Client(base_url=url, timeout=300, trust_env=False, limits=unkept)

    def __call__(self, path, body):
        key = path, json.dumps(body, sort_keys=True)
        if key not in self._answers:
            self._answers[key] = self._client.request("POST" if body else "GET", path, json=body)
        return self._answers[key]


class _Passed(Exception):
    """The server's own error."""


def proxy(upstream, fault):
    def respond(path, body):
        def forward(sent):
            answer = upstream(path, sent)
            if not answer.is_success:
                raise _Passed(Response(answer.json(), answer.status_code))
            if not (sent and sent.get("stream")):
                return [answer.json()]
            return [json.loads(line[6:]) for line in answer.text.split("\n") if line.startswith("data: {")]

        try:
            records = fault(body, forward) if path.endswith(("completions", "embeddings")) else forward(body)
        except _Passed as error:
            return error.args[0]
        if isinstance(records, Response):
            return records
        return [*map(event, records), DONE] if body and body.get("stream") else records[0]

    return serve(respond)


def healthy(body, forward):
    return forward(body)


def _choices(records):
    return [choice for record in records for choice in record["choices"]]


def rewriting(change, when=lambda body: True):
    """Pass the text of each chunk through `change`."""

    def fault(body, forward):
        records = forward(body)
        for choice in _choices(records) if when(body) else ():
            part = choice.get("delta", choice.get("message"))
            if part.get("content"):
                part["content"] = change(part["content"])
        return records

    return fault


def plain(fault, usage=True):
    """The same fault in a server with no grammars and no logprobs, and perhaps no token counts."""

    def stripped(body, forward):
        records = fault({key: value for key, value in body.items() if key != "grammar"}, forward)
        for choice in _choices(records):
            choice.pop("logprobs", None)
        return records if usage else [{"choices": record["choices"]} for record in records]

    return stripped


def ignoring(*fields):
    return lambda body, forward: forward({key: value for key, value in body.items() if key not in fields})


def reseeding(**overrides):
    seeds = count(100)
    return lambda body, forward: forward({**body, "seed": next(seeds), **overrides})


def _prompt(body):
    return body["messages"][-1]["content"]


def _asking(body, text):
    return {**body, "messages": [{"role": "user", "content": text}]}


def looping_past(words):
    return rewriting(lambda text: " again", lambda body: len(_prompt(body).split()) > words)


def looping_after(requests):
    served = count()
    return rewriting(lambda text: " again", lambda body: next(served) >= requests)


def lagging():
    """Answers the request before this one."""
    bodies = []

    def fault(body, forward):
        bodies.append(body)
        return forward(bodies[-2:][0])

    return fault


def truncating(words, keep="end", hide=False):
    """With `hide`, the usage is that of a whole prompt."""

    def fault(body, forward):
        parts = _prompt(body).split(" ")
        records = forward(_asking(body, " ".join(parts[-words:] if keep == "end" else parts[:words])))
        for record in records if hide else ():
            if "usage" in record:
                record["usage"]["prompt_tokens"] = 30 + round(1.2 * len(parts))
        return records

    return fault


def small_batch(words):
    def fault(body, forward):
        if any(len(text.split()) > words for text in body["input"]):
            return Response({"error": {"message": "More tokens than batch size"}}, 500)
        return forward(body)

    return fault


def cutting_input(words):
    return lambda body, forward: forward({**body, "input": [" ".join(t.split()[:words]) for t in body["input"]]})


split_character = rewriting(lambda text: re.sub("[埼🦙]", "\ufffd", text))
dropped_character = rewriting(lambda text: re.sub("[埼🦙]", "", text))
marker_leak = rewriting(lambda text: text.replace(" ", "Ġ").replace("\n", "Ċ"))
mojibake = rewriting(lambda text: text.encode().decode("latin-1"))
