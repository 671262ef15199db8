"""A stop string that did not stop the reply."""

from collections.abc import Iterator, Sequence

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.window import excerpt


def ignored(field: str, message: str, start: int, end: int) -> Finding:
    """The finding for any field of a request that was not obeyed."""
    cause = "The server took the field without an error and did not apply it, or a gateway dropped it."
    advice = "Run `tokenglass why`, which sends the request again."
    return Finding("ignored_setting", start, end, message, cause, advice, field)


def ignored_stop(answer: str, stops: Sequence[str], offset: int = 0) -> Iterator[Finding]:
    """A finding for the first stop string in an answer, which begins at `offset` of its reply."""
    hits = [(answer.find(stop), stop) for stop in stops if stop and stop in answer]
    if not hits:
        return
    start, stop = min(hits)
    runs_on = answer[start + len(stop) :].strip()
    what = "and runs on past it" if runs_on else "which must be left out of it"
    message = f"The reply has the `stop` string {excerpt(stop)}, {what}."
    yield ignored("stop", message, offset + start, offset + len(answer))
