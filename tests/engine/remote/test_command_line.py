"""Which words of a --launch command may be taken away."""

import os

import pytest

from support import posix_only
from tokenglass.engine.remote.command_line import CommandLine


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for option in CommandLine("").options:
        monkeypatch.delenv(option.name)


@pytest.mark.parametrize(
    ("command", "bare"),
    [
        (
            "llama-server -m 'a b.gguf' -ngl -1 -fa --port {port} -ot 'x;y=CPU'",
            "llama-server -m 'a b.gguf' --port {port}",
        ),
        ("llama-server --ctx_size=5 \\\n  --lora-scaled a 0.5 \\\n  --port={port}", "llama-server \\\n  --port={port}"),
        (
            "taskset -c 0 nice -n 5 bin/llama-server -c 5 --port {port}",
            "taskset -c 0 nice -n 5 bin/llama-server --port {port}",
        ),
        (
            "cmake -B b -j 4 && b/server -t 4 --port {port} 2>&1 | tee -a log",
            "cmake -B b -j 4 && b/server --port {port} 2>&1 | tee -a log",
        ),
        (
            "python -u -m vllm.entrypoints.api --dtype half --port {port}",
            "python -u -m vllm.entrypoints.api --port {port}",
        ),
        ("vllm serve a/b --dtype half --port {port}", "vllm serve a/b --port {port}"),
        (
            "docker run --rm -e A=1 -p {port}:80 image -c 5 --port 80",
            "docker run --rm -e A=1 -p {port}:80 image --port 80",
        ),
        ("A=1 PATH=/b OLLAMA_HOST=:{port} OLLAMA_X=2 ollama serve", "PATH=/b OLLAMA_HOST=:{port} ollama serve"),
        ("export GGML_X=1; sh -c 'serve -c 5 --port {port}'", "export GGML_X; sh -c 'serve --port {port}'"),
        ("mine -q llama-server -c 5 $MORE --port {port}", "mine -q llama-server $MORE --port {port}"),
        (
            "srun --gres=gpu:1 -p big vllm serve m -q x --port {port}",
            "srun --gres=gpu:1 -p big vllm serve m --port {port}",
        ),
        (
            "docker container run --rm -v /m:/m -p {port}:80 image -c 5",
            "docker container run --rm -v /m:/m -p {port}:80 image",
        ),
        ("vllm serve --enforce-eager a/b -q x --port {port}", "vllm serve --enforce-eager a/b --port {port}"),
        ("D=1 ./start.sh --keep-data -c 5 --port {port}", "D=1 ./start.sh --keep-data --port {port}"),
        ("P={port}; serve -c 5 --port $P", "P={port}; serve --port $P"),
        ("serve --tags test -v --port {port} # -x", "serve --port {port} # -x"),
    ],
)
@posix_only("a POSIX shell")
def test_only_the_servers_own_options_go(command, bare):
    line = CommandLine(command)
    assert line.without(line.removable) == bare


@pytest.mark.parametrize(
    "command",
    [
        "llama-server -hf a/b --offline --host 0.0.0.0 --api-key k --ssl-key-file f -a x --port {port}",
        "HF_TOKEN=t LLAMA_ARG_MODEL=m OLLAMA_NO_CLOUD=1 serve --gpt-oss-20b-default --port {port}",
        "ssh -t host 'llama-server -c 5 --port {port}'",
        "ssh -L {port}:a:80 -i key box llama-server -c 5",
        "export BUILD=b; rm -r $BUILD/*; serve --port {port}",
        "export LLAMA_DIR=b; rm -r ${LLAMA_DIR}/*; serve --port {port}",
        "export LLAMA_DIR=/b; ./clean.sh; serve --port {port}",
        "unheard-of -p big other --port {port}",
        "./start.sh {port}",
        "sleep 9 -x # {port}",
    ],
)
def test_what_names_the_model_guards_the_server_or_is_not_plainly_its_own_stays(command):
    assert CommandLine(command).removable == []


@posix_only("a POSIX shell")
def test_an_inherited_variable_is_unset_and_so_is_one_that_the_command_hides(monkeypatch):
    monkeypatch.setattr(os, "environ", {"GGML_A": "1", "GGML_B": "1", "LLAMA_API_KEY": "k", "EDITOR": "vi"})
    line = CommandLine("GGML_B=2 serve --port {port}")
    assert line.without(line.removable) == "unset GGML_B GGML_A; serve --port {port}"


def test_a_value_is_changed_in_the_servers_command_alone():
    line = CommandLine("taskset -c 0 llama-server -c 9 --port {port} --ctx-size 8 > log")
    assert line.value("-c", "--ctx-size") == "8"
    assert line.changed({("-c", "--ctx-size"): "7"}) == "taskset -c 0 llama-server --port {port} -c 7 > log"
