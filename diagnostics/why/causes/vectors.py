"""A server's embeddings are zero or not finite, of another width, or the same for different texts."""

from itertools import pairwise

from tokenglass.diagnostics.compare.reference import OWN_REPLIES
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.doctor.endpoint.protocol import UNLIKE_TEXTS
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Blamed, Cause, NotTested, Ruling
from tokenglass.diagnostics.why.causes.exchange import findings_of, send_again
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.engine.remote.apis.embeddings import EmbeddingApi
from tokenglass.engine.text.prefix import common_prefix_length

_MOST_TEXTS = 8  # that are embedded singly
_BASIS = OWN_REPLIES._replace(blind_to="whether the fault is the server's own or its model file's")


def test(inquiry: Inquiry) -> Ruling | None:
    server = inquiry.subject
    findings = findings_of(inquiry, "bad_vector", "non_finite")
    if not isinstance(server, ServerReply) or not findings:
        return None
    finding = findings[0]
    came_again, account = send_again(server, finding)
    server.log.step(account)
    advice = f"{finding.cause} {REPORT_IT}"
    if finding.field == "same":
        return _explain_same_vectors(server, finding, account)
    if not came_again and finding.field == "width":
        advice = "If the server has changed its model, embed all of the stored texts again."
    return Blamed("server", f"The server gives bad vectors. {finding.message} {account}", advice, basis=_BASIS)


def _explain_same_vectors(server: ServerReply, finding: Finding, account: str) -> Ruling:
    """A sound model, too, gives one vector to texts that it knows no word of."""
    if _gives_same_vectors(server, UNLIKE_TEXTS):
        summary = f"The server gives bad vectors. {finding.message} {account} So do two unlike English sentences."
        return Blamed("server", summary, REPORT_IT, basis=_BASIS)
    if _reads_only_the_start(server):
        summary = f"The server reads only the start of a long text. {finding.message} Their ends alone do not."
        return Blamed("server", summary, "Split long texts, as `tokenglass embed` does.", "context", basis=_BASIS)
    doubt = "Two English sentences do not, so the model may know none of these words, or the texts were cut."
    return NotTested(f"{finding.message} {doubt}", went_wrong=True)


def _reads_only_the_start(server: ServerReply) -> bool:
    """Whether the texts with the longest shared start get one vector with it, and unlike ones without it."""
    api = server.runner.api
    assert isinstance(api, EmbeddingApi)
    texts = sorted({text for text in api.inputs(server.runner.body) if isinstance(text, str)})
    starts = [first[: common_prefix_length(first, second)] for first, second in pairwise(texts)]
    start = max(starts, key=len, default="")
    alike = [text for text in texts if text.startswith(start)]
    if not start or not _gives_same_vectors(server, alike):
        return False
    return _gives_same_vectors(server, [text.removeprefix(start) for text in alike]) is False


def _gives_same_vectors(server: ServerReply, texts: list[str]) -> bool | None:
    """Whether any two of these texts get one vector, each in a request of its own. None after an error."""
    server.log.doing("Embedding other texts")
    body = server.runner.body
    key = "input" if "input" in body else "prompt"
    distinct = list(dict.fromkeys(texts))[:_MOST_TEXTS]
    digests = [vector.digest for text in distinct for vector in server.runner.send(body | {key: text}).vectors]
    return len(set(digests)) < len(digests) if len(digests) == len(distinct) else None


CAUSE = Cause("vectors", "the server's embeddings", test)
