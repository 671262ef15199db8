"""What a bug report gives away."""

import json
import sys

import httpx
import pytest

from support import cli
from support.server import Response, scripted, stream
from support.tapping import tapped
from tokenglass.configs import SPECS, Settings
from tokenglass.diagnostics.traces import redacted
from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.remote.command_secrets import without_secrets
from tokenglass.engine.remote.launch import LaunchedServer

LEAK = "TheĠlatestĠnewsĊĊInĠtheĠworld"
EARLIER = [{"role": role, "content": "My quokka is ill. " * 300} for role in ("system", "user", "assistant")]
PARTS = [{"type": "text", "text": "Any news?"}, {"type": "text", "text": "quokka"}]
PARTS += [{"type": "file", "file": {"filename": "quokka.pdf"}}]
BODY = {
    "model": "m",
    "stream": True,
    "messages": [*EARLIER, {"role": "user", "name": "alice", "content": PARTS}],
    "tools": [{"type": "function", "function": {"name": "feed_quokka"}}],
    "user": "alice@example.com",
    "metadata": {"user_id": "alice"},
}


def leaking(body):
    if "news" not in str(body):
        return stream("Fine.")
    return stream(LEAK) if body.get("stream") else {"choices": [{"message": {"content": LEAK}}]}


def quoting(body):
    return Response({"error": f"cannot parse {json.dumps(body)}"}, 500) if "news" in str(body) else stream("Fine.")


def send(server, body=BODY):
    with tapped(server.url) as tap:
        httpx.post(f"{tap.url}/v1/chat/completions", json=body, trust_env=False)
        tap.next()


def given_away(result):
    return [word for word in ("quokka", "alice") if word in (result.stdout + result.stderr).lower()]


@pytest.mark.parametrize("model", ["/home/alice/models/m.gguf", r"C:\Users\alice\m.gguf", "alice/m.gguf"])
@pytest.mark.slow
def test_without_text_there_is_none_even_from_an_error_or_a_path(model):
    with scripted(quoting, models=[model]) as server:
        send(server, BODY | {"model": model, "stop": ["quokka"]})
        results = [cli("trace", "export", "--no-text"), cli("why", "--report", "--no-text")]
        as_json = cli("why", "--json", "--no-text")
    for result in results:
        assert not given_away(result) and "news" not in result.stdout
        assert "| model | m.gguf |" in result.stdout and "the server answered 500" in result.stdout
    assert "## Verdict: server" in results[1].stdout
    assert not given_away(as_json) and as_json.json["verdict"] == "server"


def test_no_setting_that_takes_text_is_shown():
    settings = Settings()
    texts = [name for name, spec in SPECS.items() if spec.type in (str, str | None, tuple[str, ...])]
    vars(settings).update(dict.fromkeys(texts, "/home/alice/a b/c"))
    assert {redacted.setting(settings, name) for name in texts} == {"(left out)", "c"}
    assert redacted.origin(settings.taking({"seed": 1}, "preset alice"), "seed") == "a preset"


@pytest.mark.parametrize(("answer", "shown"), [(leaking, LEAK), (quoting, "cannot parse")])
@pytest.mark.slow
def test_whys_report_has_only_the_smallest_request(answer, shown):
    with scripted(answer) as server:
        send(server)
        result = cli("why", "--report")
    assert not given_away(result) and len(result.stdout) < 5000
    assert "Any news?" in result.stdout.partition("curl -N")[2] and shown in result.stdout.partition("It gave:")[2]
    assert given_away(cli("trace", "export"))[0] == "quokka"


@pytest.mark.slow
def test_a_request_that_does_not_fail_again_is_left_out_and_who_asked_always_is():
    with scripted(stream("Fine.")) as server:
        send(server)
        assert given_away(cli("trace", "export")) == ["quokka"]
        result = cli("why", "--report")
        assert not given_away(result)
        assert "trace export" in result.stdout
        assert given_away(cli("trace", "export")) == ["quokka"]
    with scripted(lambda body: leaking(body) if "metadata" in body else stream("Fine.")) as server:
        send(server)
        result = cli("why", "--report")
        assert not given_away(result)
        assert '"metadata":{"user_id":"x"}' in result.stdout


@pytest.mark.parametrize(
    ("secret", "shown"),
    [
        ("--password S3", "--password KEY"),
        ("--client-secret 'S3 S3'", "--client-secret KEY"),
        ("--api-key S3 S3 -c 1", "--api-key KEY -c 1"),
        ("--api-key \\\n  S3 --api-key=S3,S3", "--api-key \\\n  KEY --api-key=KEY"),
        ("-H 'Authorization: Bearer S3'", "-H 'Authorization: Bearer KEY'"),
        ('--header "X-Api-Key: S3"', '--header "X-Api-Key: KEY"'),
        ("-mu https://me:S3@host/m.gguf", "-mu https://KEY@host/m.gguf"),
        ("-mu 'https://host/m?a=1&token=S3&b=2'", "-mu 'https://host/m?a=1&token=KEY&b=2'"),
        ('-e AWS_SECRET_ACCESS_KEY=S3 -e DB_PASS="S3 S3"', "-e AWS_SECRET_ACCESS_KEY=KEY -e DB_PASS=KEY"),
        ("""--config '{"api_key": "S3"}'""", """--config '{"api_key": "KEY"}'"""),
        ("--login hf_0123456789abcdefS3", "--login KEY"),
        ('"--api-key" "S3" "-c" 1', '"--api-key" KEY "-c" 1'),
        ("-e API_KEY_2=S3 --secret_key_base S3", "-e API_KEY_2=KEY --secret_key_base KEY"),
        ("-mu https://me:S3/S3@host", "-mu https://KEY@host"),
        ("--header X-Api-Key:S3 -c 1", "--header X-Api-Key:KEY -c 1"),
        ("--db me:S3@host:5432", "--db me:KEY@host:5432"),
        ("-u me:S3", "-u me:KEY"),
        ("--api-key S3 && more", "--api-key KEY && more"),
    ],
)
def test_a_launch_command_is_shown_without_its_secrets(secret, shown):
    assert without_secrets(f"serve {secret} --port 1") == f"serve {shown} --port 1"


def test_a_launch_command_keeps_what_is_no_secret():
    line = (
        "A=1 docker run -u 1000:1000 serve --max-tokens 5 --tokenizer t --ssl-key-file k.pem --api-key-file keys.txt "
        "--override-kv tokenizer.ggml.add_bos_token=bool:false --rpc 10.0.0.1:50052 -hf a/b:Q8_0 --port {port} > log"
    )
    assert without_secrets(line) == line


def test_a_server_that_prints_its_secrets_and_ends_does_not_give_them_away():
    command = f'{sys.executable} -c "import sys; sys.exit(str(sys.argv))" --password hunter2 --port {{port}}'
    with pytest.raises(NeverCameUp, match="'--password', 'KEY'"):
        LaunchedServer(command, 30).start()
