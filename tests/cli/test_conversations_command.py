import json
import signal
import subprocess

import pytest

from support import TOKENGLASS, Process, cli, posix_only
from support.server import CUT, STALL, chunk, scripted, stream
from tokenglass.engine.conversations.store import Store


def test_run_saves_and_continues_and_the_result_can_be_managed(starter, threads):
    options = "-t", threads, "-n", 4, "--temp", 0, "--json"
    first = cli("run", "-m", starter, "--system", "Be brief.", "--save", "Name a colour.", *options).json
    second = cli("run", "--continue", "Another.", *options).json
    key = first["conversation"]
    assert second["conversation"] == key and second["prompt_ids"][: len(first["prompt_ids"])] == first["prompt_ids"]
    exported = [each["content"] for each in cli("conversations", "export", key, "--json").json]
    assert exported == ["Be brief.", "Name a colour.", first["text"], "Another.", second["text"]]
    cli("conversations", "rename", key, "\x1b[2J[red]Hues")
    assert "␛[2J[red]Hues" in cli("conversations", "search", "another").stdout
    cli("conversations", "delete", key)
    assert cli("run", "--resume", key, "More").returncode == 2


def test_models_lists_suggestions():
    assert cli("models", "--json").json["suggested"][0]["spec"] in cli("models").stdout


@posix_only("POSIX signals")
@pytest.mark.parametrize(("how", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129), ("head", 0)])
@pytest.mark.slow
def test_a_reply_that_is_cut_off_is_saved_as_far_as_it_was_printed(tiny, how, status):
    command = [TOKENGLASS, "run", "-m", tiny(), "-t", "1", "-c", "100000", "--ignore-eos", "--save", "hi"]
    with Process(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read(300)
        if how == "head":
            process.stdout.close()
        else:
            process.send_signal(getattr(signal, how))
            printed += process.stdout.read().removesuffix(b"\n")
    reply = Store().load().path[-1]
    assert (process.returncode, reply.content.encode()[: len(printed)]) == (status, printed)
    assert (reply.details["finish_reason"], len(Store().tokens(reply)) > 50) == ("cancelled", True)


@pytest.mark.parametrize("ending", [CUT, pytest.param(STALL, marks=posix_only("signals"))], ids=["failed", "cancelled"])
@pytest.mark.slow
def test_a_reply_that_never_began_is_neither_saved_nor_sent(ending):
    replies = iter([[chunk(role="assistant"), ending], stream("Fine")])
    with scripted(lambda _: next(replies)) as server:
        with Process([TOKENGLASS, "run", "--url", server.url, "--save", "one"]) as process:
            if ending is STALL:
                while not Store().search():  # the prompt is saved once the server has taken it
                    assert server.stalled.wait(60)
                process.send_signal(signal.SIGINT)
        assert process.returncode == (3 if ending is CUT else 130)
        assert [(entry.role, entry.content) for entry in Store().load().entries.values()] == [("user", "one")]
        cli("run", "--url", server.url, "--continue", "two")
    (sent,) = server.requests[-1][1]["messages"]
    assert [part["text"] for part in sent["content"]] == ["one", "two"]


def test_a_saved_messages_file_goes_on_and_exports_as_it_was_sent(tmp_path):
    thinking = {"role": "assistant", "content": "Yes", "reasoning_content": "a </think> b"}
    messages = [{"role": "user", "content": "one"}, thinking, *({"role": "user", "content": text} for text in "xy")]
    path = tmp_path / "m.json"
    path.write_text(json.dumps(messages))
    with scripted(stream("Fine"), "llamacpp") as server:
        cli("run", "--url", server.url, "--save", "--messages", path)
        cli("run", "--url", server.url, "--continue", "more")
    assert server.requests[-1][1]["messages"][:4] == cli("conversations", "export", "--json").json[:4] == messages
