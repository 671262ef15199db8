import pytest

from support import cli


@pytest.mark.slow
def test_diff_of_two_quantisations(starter, starter_f16, threads):
    found = cli("diff", starter_f16, starter, "-t", threads, "--tokens", 48, "--json").json
    assert 1e-4 < found["kl"]["mean"] < 0.02
    assert found["top_token_agreement"] > 0.8
    assert found["perplexity"]["b"] == pytest.approx(found["perplexity"]["a"], rel=0.05)


@pytest.mark.slow
def test_diff_finds_the_first_token_and_layer(tiny, plant):
    same = cli("diff", "-m", tiny(), "-t", 1, "--b", "-ub 8 flash_attn=off", "--json").json
    assert (same["diverges"], same["first_token"], same["first_layer"], same["top_token_agreement"]) == (
        False,
        None,
        None,
        1,
    )
    plant("layer=2 flash from=100")
    found = cli("diff", "-m", tiny(), "-t", 1, "--json").json
    assert (found["diverges"], found["first_token"], found["first_layer"]) == (True, 100, 2)
    shown = cli("diff", "-m", tiny(), "-t", 1).stdout
    assert "from token 100 and layer 2" in shown and "None" not in shown
    assert cli("diff", tiny(), tiny(vocabulary=300)).returncode == 2


@pytest.mark.parametrize(
    ("side", "said"),
    [("--url http://localhost:1", "diff URL URL"), ("--temp 2 -t 2", "temperature"), ("draft=off", "draft")],
)
@pytest.mark.parametrize("flag", ["--a", "--b"])
def test_a_side_that_cannot_be_compared_is_refused(tiny, flag, side, said):
    result = cli("diff", "-m", tiny(), flag, side)
    assert (result.returncode, result.stdout, said in result.stderr) == (2, "", True)


def test_a_server_in_a_settings_file_is_refused_too(tiny, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text('url = "http://localhost:1"')
    assert cli("diff", "-m", tiny(), "--config", config).returncode == 2


def test_offload_that_a_side_did_not_get_is_named(tiny):
    assert "3 layers was requested" in cli("diff", "-m", tiny(), "--b", "-ngl 3 -dev none", "--tokens", 9).stderr
