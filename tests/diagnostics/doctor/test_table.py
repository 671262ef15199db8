"""The table of checks, held to the functions that do the work and to the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tokenglass.diagnostics.detectors.findings import KINDS
from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.doctor.chat import checks as chat
from tokenglass.diagnostics.doctor.endpoint import checks as endpoint
from tokenglass.diagnostics.doctor.local import checks as local
from tokenglass.diagnostics.doctor.original import checks as original
from tokenglass.diagnostics.doctor.table import CHECKS, WRONG_ANSWER, Need
from tokenglass.engine import InputError

MANUAL = Path(__file__).parents[3] / "docs" / "checks.md"


def ids(target, only=()):
    return [check.id for check in table.selected(target, only, has_original=True)]


def documented(heading):
    """The ids in a section's table. A row has a group and its checks, or else ids, where `.name` keeps the group."""
    _, _, rest = MANUAL.read_text(encoding="utf-8").partition(f"\n## {heading}\n")
    section, _, _ = rest.partition("\n## ")
    listed = set()
    for first_cell, second_cell in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE):
        names = re.findall("`(.*?)`", first_cell)
        group = table.group_of(names[0])
        if names == [group]:
            names = re.findall("`(.*?)`", second_cell)
            listed |= {f"{group}.{name}" for name in names}
        else:
            listed |= {group + name if name.startswith(".") else name for name in names}
    return listed


def test_every_row_has_a_function_and_every_function_a_row():
    assert sorted(ids("server")) == sorted(endpoint.FUNCTIONS)
    asked_locally = [name for name in chat.FUNCTIONS if name in ids("local")]
    assert sorted(ids("local")) == sorted([*local.FUNCTIONS, *original.FUNCTIONS, *asked_locally])
    assert {check.id for check in CHECKS if Need.ORIGINAL in check.needs} == set(original.FUNCTIONS)


def test_the_manual_lists_the_same_checks():
    for_both = documented("Tools and reasoning") | documented("Images")
    assert for_both <= {check.id for check in CHECKS}
    assert set(ids("local")) - for_both == documented("A local model")
    assert set(ids("server")) - for_both == documented("A server")


def test_a_check_explains_only_declared_kinds():
    explained = {kind for check in CHECKS for kind in check.explains}
    assert explained == {*KINDS, WRONG_ANSWER}


def test_one_id_can_be_another_check_on_each_target():
    assert table.check("detokenizer.stream", "local").of_file
    assert not table.check("detokenizer.stream", "server").of_file
    with pytest.raises(KeyError):
        table.check("tools.stream", "local")


def test_only_takes_ids_and_groups_and_keeps_the_order():
    assert ids("local", ["sampler", "file.loads"]) == ["file.loads", "sampler.seed", "sampler.settings"]
    assert ids("server", ["weights", "sampler.seed"]) == ["sampler.seed"]


@pytest.mark.parametrize("name", ["weights", "samp", "sampler.settings", "original"])
def test_a_name_that_chooses_nothing_is_refused(name):
    with pytest.raises(InputError, match="no check or group"):
        table.selected("server", [name])


def test_the_table_and_the_client_import_no_worker_code():
    code = "import sys, tokenglass.diagnostics.doctor.local_suite; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tokenglass.diagnostics.doctor.table" in modules
    assert not {"llama_cpp", "tokenglass.engine.worker.lab", "httpx"} & set(modules)
