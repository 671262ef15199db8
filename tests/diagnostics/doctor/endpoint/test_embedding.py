"""The embedding checks, against a real llama-server."""

import pytest

from support.proxy import Upstream, cutting_input, healthy, proxy, small_batch
from support.server import llama_server
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine.remote.endpoint import Endpoint


@pytest.fixture(scope="module")
def upstream(minilm, threads):
    with llama_server(minilm, "--embeddings", threads=threads) as url:
        yield Upstream(url)


def reversing(body, forward):
    return forward({**body, "input": body["input"][::-1]})


@pytest.mark.parametrize(
    ("fault", "only", "expected"),
    [
        (healthy, [], {"protocol.embeddings": "pass", "embedding.batch": "pass", "embedding.long_input": "pass"}),
        (small_batch(128), ["embedding"], {"embedding.batch": "pass", "embedding.long_input": "fail"}),
        (cutting_input(400), ["embedding"], {"embedding.batch": "pass", "embedding.long_input": "fail"}),
        (reversing, ["embedding"], {"embedding.batch": "fail", "embedding.long_input": "pass"}),
    ],
)
def test_embedding_checks(upstream, fault, only, expected):
    with proxy(upstream, fault) as server, Endpoint(url=server.url) as endpoint:
        results = list(examine(endpoint, endpoint.settings, only, quick=True))
    assert {result.id: result.status for result in results if result.status != "skip"} == expected, results
