import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from support import cli, posix_only
from tokenglass.configs import paths
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.models.sources import hub_cache, stores
from tokenglass.engine.models.sources.hub import offers
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.removal import remove


def specs():
    return [model.spec for model in stores.installed()]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def quantisations(hub, write_gguf):
    data = write_gguf().read_bytes()
    hub.files = {"m-Q8_0.gguf": data + b"8", "m-Q4_K_M.gguf": data, "m-Q2_K.gguf": data + b"22", "mmproj-F16.gguf": b""}
    return len(data)


def test_a_repositorys_quantisations_are_listed_with_their_sizes(quantisations):
    listed = [(offer.spec, offer.size - quantisations) for offer in offers("owner/repo")]
    assert listed == [("owner/repo:Q4_K_M", 0), ("owner/repo:Q2_K", 2), ("owner/repo:Q8_0", 1)]


def test_only_what_tokenglass_downloaded_is_removed(quantisations, refusal):
    theirs = hf_hub_download("owner/repo", "m-Q8_0.gguf", cache_dir=hub_cache.root())
    before = files_in(hub_cache.root())
    for quant in ("Q8_0", "Q2_K", "Q4_K_M"):
        resolve(f"owner/repo:{quant}")
    assert "several models" in refusal(remove, "owner/repo")
    assert "no record of downloading" in refusal(remove, "owner/repo:Q8_0") and "no record" in refusal(remove, theirs)
    assert remove("owner/repo:q2_k").freed == quantisations + 2
    assert [file.name for file in remove("owner/repo:Q4_K_M").files] == ["m-Q4_K_M.gguf"]
    assert specs() == ["owner/repo:Q8_0"]
    assert [file for file in files_in(hub_cache.root()) if file.suffix != ".lock"] == [
        file for file in before if file.suffix != ".lock"
    ]


def test_a_file_that_something_else_downloaded_again_is_no_longer_ours(quantisations, refusal):
    file = resolve("owner/repo")
    file.resolve().write_bytes(file.read_bytes() + b"new")
    assert "no record" in refusal(remove, "owner/repo") and file.exists()


def test_a_downloaded_checkpoint_goes_with_its_last_conversion(hub, checkpoint):
    checkpoint.save()
    hub.files = {file.name: file.read_bytes() for file in checkpoint.folder.iterdir()}
    resolve("owner/repo")
    resolve("owner/repo:f16")
    remove("owner/repo")
    assert specs() == ["owner/repo:f16"] and hub_cache.cached_checkpoint("owner/repo")
    remove("owner/repo:F16")
    assert hub_cache.repos() == [] and [file.name for file in files_in(paths.models_dir())] in ([], [".lock"])


def test_the_users_own_files_stay(checkpoint, write_gguf, refusal):
    checkpoint.save()
    before = files_in(checkpoint.folder)
    converted = resolve(str(checkpoint.folder))
    assert converted in remove(str(checkpoint.folder)).files and not converted.exists()
    assert files_in(checkpoint.folder) == before
    for spec in (checkpoint.folder, write_gguf()):
        assert "neither made nor downloaded" in refusal(remove, str(spec))
    assert "no record" in refusal(remove, str(write_gguf("llama_cache/m.gguf")))
    assert "not on this machine" in refusal(remove, "owner/absent")


def test_a_suggestion_that_is_here_is_not_offered(quantisations):
    assert stores.suggested(stores.installed()) == stores.SUGGESTED
    resolve(stores.STARTER)
    assert stores.suggested(stores.installed()) == stores.SUGGESTED[1:]


@posix_only("links")
def test_a_download_in_the_caches_shared_store_is_freed(quantisations):
    blob = resolve("owner/repo").resolve()
    store = {"xet_hash": "a" * 64, "cache_dir": hub_cache.root(), "expected_size": quantisations}
    assert publish_blob_to_shared_store(blob_path=str(blob), **store)
    data = blob.resolve()
    assert remove("owner/repo").freed == quantisations and not data.exists() and hub_cache.repos() == []


def test_the_commands_print_paths_and_a_removed_model_is_not_the_last(checkpoint):
    path = cli("models", "pull", checkpoint.save()).stdout.strip()
    assert path in cli("models").stdout
    Store().remember_model(str(checkpoint.folder))
    assert path in cli("models", "rm", checkpoint.folder).stdout.splitlines() and Store().last_model() is None
