from support import cli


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
