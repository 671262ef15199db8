"""What the doctor gives a maintainer: the requests that show a fault, the build and the model."""

import shutil
import subprocess

import pytest

from support import cli
from support.server import DONE, Response, chunk, scripted, serve, stream
from tokenglass.diagnostics.doctor import report
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.remote.endpoint import Endpoint

KEY = "sk-9f8e7d6c5b4a3f2e1d0c"
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")


def posts(server):
    return [(path, body) for path, body, _ in server.requests if body]


def replayed(server, commands):
    """The requests that a server gets when these lines are pasted into a shell."""
    server.requests.clear()
    subprocess.run(["bash", "-e"], input=commands, text=True, capture_output=True, check=True)
    return posts(server)


def results_of(server, *only):
    with Endpoint(url=server.url) as endpoint:
        return list(examine(endpoint, endpoint.settings, only, quick=True))


def leaking_markers(path, body):
    """A llama-server that leaks a vocabulary's markers, but only when it is asked about the sea."""
    if path == "/v1/models":
        return {"data": [{"id": "my-model", "owned_by": "llamacpp"}]}
    if path == "/props":
        return {"build_info": "b1234-abcdef"}
    return stream("TheĠlatestĠnewsĊĊIn" if "sea" in str(body) else "It is fine.")


@needs_curl
def test_a_failure_gives_its_own_request_and_never_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    file = tmp_path / "report.md"
    with serve(leaking_markers) as server:
        flags = ["--url", server.url, "--api-key-env", "MY_KEY", "--quick", "--only", "detokenizer.markers,quality"]
        printed = cli("doctor", *flags, "--report", file)
        [faulty_request] = [(path, body) for path, body in posts(server) if "sea" in str(body)]
        passed, failed = cli("doctor", *flags, "--json").json["checks"]
        assert replayed(server, failed["reproduce"]) == [faulty_request]
        assert server.requests[0][2]["Authorization"] == f"Bearer {KEY}"

    assert (printed.returncode, passed["reproduce"]) == (1, None)
    assert failed["reproduce"] in printed.stdout.splitlines()
    markdown = file.read_text(encoding="utf-8")
    assert failed["reproduce"] in markdown.splitlines()
    assert "| model | my-model |" in markdown and "| build | llama-server b1234-abcdef |" in markdown
    assert KEY not in printed.stdout + printed.stderr + markdown


@needs_curl
def test_a_request_that_ends_in_an_error():
    with scripted(lambda body: Response({"error": "boom"}, 500) if "sea" in str(body) else stream("Fine.")) as server:
        [result] = results_of(server, "quality")
        last_request = posts(server)[-1]
        assert replayed(server, result.reproduce) == [last_request]


@needs_curl
def test_a_fault_of_state_gives_the_requests_between_too():
    replies = iter([stream("Paris")])
    with scripted(lambda _: next(replies, [*map(chunk, [" the"] * 24), chunk(finish="length"), DONE])) as server:
        [result] = results_of(server, "state.repeat")
        first_to_repeat = posts(server)[:4]
        assert first_to_repeat[0] == first_to_repeat[-1]
        assert replayed(server, result.reproduce) == first_to_repeat

        replies = iter([stream("Paris")])
        *_, lasting = results_of(server, "state", "detokenizer")
    first, comment, last = lasting.reproduce.splitlines()
    assert first == last and comment.startswith("# ") and "other requests came between" in comment


def test_a_request_that_would_flood_a_terminal_is_left_to_the_report():
    result = Result("fail", "Bad.", reproduce="curl " + "x" * 200_000)
    assert "--report" in report.command_lines(result) and "curl" not in report.command_lines(result)


def test_a_local_report_names_the_file_and_the_build(tiny, tmp_path):
    file = tmp_path / "report.md"
    cli("doctor", "-m", tiny(), "--only", "file.structure", "--report", file)
    markdown = file.read_text(encoding="utf-8")
    assert f"| fingerprint | {read_header(tmp_path / tiny()).fingerprint} |" in markdown
    assert "| file | tiny.gguf |" in markdown and "| build | llama-cpp-python " in markdown
