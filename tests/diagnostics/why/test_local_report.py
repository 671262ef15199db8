"""The report's command, and finding a trace by the name that the user typed."""

import os
import subprocess
from pathlib import Path

from support import TOKENGLASS, cli, posix_only
from support.tiny import adapter
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.why.subjects.local_report import command
from tokenglass.engine.models.sources.stores import STARTER


@posix_only("a POSIX shell")
def test_the_command_gives_the_reply_again_by_the_models_public_name(starter, home):
    (home / "models").symlink_to(starter.parent)
    reply = cli("run", "-m", STARTER, "-t", 1, "-n", 6, "--temp", 2, "--json", "It's a $HOME").json
    line = command(traces.load(Path(reply["trace"])))
    path = {"PATH": f"{Path(TOKENGLASS).parent}{os.pathsep}{os.environ['PATH']}"}
    again = subprocess.run(line, shell=True, env=os.environ | path, capture_output=True, text=True, check=True)
    assert f"-m {STARTER} " in line and again.stdout.strip() == reply["text"].strip()
    assert [len(cli("trace", "list", "-m", f"{STARTER}:{each}", "--json").json) for each in ("q8_0", "f16")] == [2, 0]


def test_a_files_folder_stays_private(tiny, tmp_path):
    reply = cli("run", "-m", tiny(), "--lora", adapter(tmp_path / "a.gguf"), "-t", 1, "-n", 1, "--json", "Hi").json
    line = command(traces.load(Path(reply["trace"])))
    assert " -m tiny.gguf " in line and " --lora a.gguf " in line


def test_the_command_keeps_the_models_own_defaults_off(tiny):
    reply = cli("run", "-m", tiny(), "--no-model-defaults", "-t", 1, "-n", 1, "--json", "Hi").json
    assert " --no-model-defaults " in command(traces.load(Path(reply["trace"])))
