import shutil

from tokenglass.diagnostics import why
from tokenglass.diagnostics.doctor import runner
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.events import Loaded


async def test_a_settings_name_or_flag_is_a_command(chat):
    async with chat() as user:
        for line in ("/temp 0.5", "/top-k 7", "/min_p 0.2", "/-n 9", "/--ignore-eos", "/theme light", "/theme light"):
            await user.say(line)
        found = user.session.settings
        assert (found.temperature, found.top_k, found.min_p, found.max_tokens, found.ignore_eos) == (0.5, 7, 0.2, 9, 1)
        assert not user.engine.requests and found.theme == "light"


async def test_doctor_takes_the_command_lines_flags(chat, monkeypatch, tmp_path):
    seen = []

    def examine(_, settings, only, quick, *__, **___):
        seen.append((settings.cache_type_k, settings.ubatch, only, quick))
        yield Result("pass", "Fine.", id="state.reset")

    monkeypatch.setattr(runner, "examine", examine)
    async with chat() as user:
        await user.say(f"/doctor --quick --only=state,weights -ctk q8_0 -ub 32 --report {tmp_path}/r.md")
        await user.until((tmp_path / "r.md").exists)
        assert seen == [("q8_0", 32, ["state", "weights"], True)] and user.session.settings.cache_type_k == "f16"


async def test_a_verdict_stays_under_its_reply(chat, monkeypatch):
    found = why.Explanation("model_file", "model file", "Its RoPE base is wrong.", "Convert it again.")
    monkeypatch.setattr(why, "explain", lambda *_, **__: found)
    async with chat() as user:
        await user.say("Go", "One")
        await user.say("/why")
        await user.sees("Convert it again.")
        await user.press("escape")
        assert user.app.screen is user.chat and "Its RoPE base is wrong." in user.screen
        assert Store().load().path[-1].details["verdict"]["verdict"] == "model_file"


async def test_the_picker_has_the_current_model_its_siblings_folders_and_paths(chat, tiny, tmp_path):
    for name in ("here/Tiny-Q8_0.gguf", "here/Tiny-Q4_K_M.gguf", "mine/Kept-F16.gguf", "elsewhere/Far.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(tiny(), tmp_path / name)
    async with chat((160, 48), model=f"{tmp_path}/here/Tiny-Q8_0.gguf", model_folders=[f"{tmp_path}/mine"]) as user:
        await user.say("/model")
        await user.sees("your folders")
        rows = [" ".join(line.split()) for line in user.screen.splitlines()]
        for name, where in (("Tiny-Q8_0", "current"), ("Tiny-Q4_K_M", "beside it"), ("Kept-F16", "your folders")):
            assert any(name in row and where in row for row in rows)
        user.app.screen.field.value = f"{tmp_path}/els"
        await user.sees("elsewhere/")
        await user.press("tab")
        await user.sees("Far.gguf")
        await user.press("enter")
        await user.until(lambda: user.engine.loads[-1].model == f"{tmp_path}/elsewhere/Far.gguf")


async def test_the_speed_panel_forgets_the_old_model(chat):
    async with chat((160, 48)) as user:
        await user.say("Go", "One two three")
        assert "125 tok/s" in user.screen
        user.engine.loaded = Loaded("0123abcd" * 5, "b.gguf", quantisation="Q4_K_M", context=2048, title="Known")
        await user.say("/model b.gguf")
        await user.sees("Known")
        assert "125 tok/s" not in user.screen and "0123abcd" not in user.screen


async def test_search_opens_the_branch_that_matched(chat):
    async with chat() as user:
        await user.say("Go", "A puffin")
        await user.say("/regen", "A wren")
        await user.say("/new")
        await user.press("ctrl+o", *"puff")
        await user.sees("A puffin")
        await user.press("enter")
        await user.until(lambda: user.contents == ["Go", "A puffin"])
