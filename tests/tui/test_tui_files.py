"""Files in a message, and choosing a model."""

import shutil
from dataclasses import replace
from pathlib import Path

from support import pdf
from tokenglass.engine import Engine
from tokenglass.engine.errors import PromptTooLong
from tokenglass.engine.models.sources import hub
from tokenglass.engine.models.sources.hub import Offer
from tokenglass.engine.worker.handles import inspection


async def test_several_files_show_their_cost_and_a_bad_one_leaves_the_command(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pdf.write(tmp_path / "a.pdf", "one two three")
    (tmp_path / "src").mkdir()
    for number in range(6):
        (tmp_path / f"src/{number}.py").write_text("word " * (number + 1))
    async with chat() as user:
        await user.say("/file a.pdf absent.txt")
        await user.sees("Cannot read absent.txt")
        assert user.chat.composer.text == "/file a.pdf absent.txt"
        await user.say("/file src")
        await user.sees("⟦1: 6 files")
        await user.say("/file a.pdf src/0*")
        await user.sees("a.pdf, 6 tokens")
        await user.say(f"{user.chat.composer.text}/file src")
        await user.sees("⟦4: 6 files, 39 tokens")
        assert "5.py (9 tokens)" in user.screen and user.contents == []
        await user.say(f"{user.chat.composer.text}Why?")
        assert user.contents[0].startswith("a.pdf:\n```\none two three\n```\n") and "5.py:" in user.contents[0]


async def test_a_message_that_is_too_long_comes_back_with_its_question_editable(chat, tmp_path):
    (tmp_path / "long.txt").write_text("word\n" * 3000)
    async with chat() as user:
        await user.say(f"/file {tmp_path}/long.txt")
        await user.sees("long.txt, 3,003 tokens")
        typed = f"{user.chat.composer.text}What is this?"
        await user.say(typed, PromptTooLong(3020, 0, 2048, "setting"))
        note = user.session.notes[-1].text
        assert "3,020" in note and "F4" in note and "-c" not in note and user.chat.composer.text == typed
        await user.press("enter")
        await user.say("/edit")
        assert user.chat.composer.text.endswith("What is this?")
        assert user.chat.composer.expanded_text == user.contents[0]


async def test_a_base_model_continues_the_text_and_says_so(chat):
    async with chat() as user:
        chat_model = user.engine.loaded
        user.engine.loaded = replace(chat_model, has_template=False)
        await user.say("/model me/base")
        await user.say("Once upon")
        assert user.engine.requests[-1].settings.raw and "base model" in user.screen
        user.engine.loaded = replace(chat_model, has_template=True)
        await user.say("/model me/chat")
        await user.say("Hello")
        assert not user.engine.requests[-1].settings.raw and len(user.session.notes) == 1


def row_of(user, name):
    return next((" ".join(row.split()) for row in user.screen.splitlines() if f" {name} " in row), "")


async def test_the_picker_says_what_each_model_is_for_and_whether_it_fits(chat, tiny, minilm, tmp_path):
    for name, file in {"Talker": tiny(), "Plain": tiny(template=None), "Vectors": minilm}.items():
        shutil.copy(file, tmp_path / f"{name}.gguf")
    (tmp_path / "Cut.gguf").write_bytes(b"GGUF\3\0\0\0")
    async with chat((160, 48), model_folders=[str(tmp_path)]) as user:
        await user.say("/model")
        await user.until(lambda: "fits" in row_of(user, "Vectors"))
        assert "embedder" in row_of(user, "Vectors") and "won't load" in row_of(user, "Cut")
        assert "chat" in row_of(user, "Talker") and "fits" in row_of(user, "Talker")
        assert "base" in row_of(user, "Plain")


async def test_the_picker_lists_a_repositorys_quantisations(chat, monkeypatch):
    offers = [Offer("me/repo:Q4_K_M", 5 << 20, converts=False), Offer("me/repo:F16", 1 << 50, converts=False)]
    monkeypatch.setattr(hub, "offers", lambda _: offers)
    async with chat() as user:
        await user.say("/model")
        await user.press(*"me/repo", "enter")
        await user.until(lambda: "too big" in row_of(user, "F16"))
        assert "(default) 5.0 MiB may fit" in row_of(user, "Q4_K_M")
        await user.press("enter")
        await user.until(lambda: user.engine.loads[-1].model == "me/repo:Q4_K_M")


def test_a_model_fits_by_the_memory_that_the_loaded_one_would_give_back(tiny):
    with Engine(model=tiny()) as engine:
        fits = [engine.call(inspection.fit_in_place_of, engine.settings, {"CPU": held}) for held in (0, -(1 << 50))]
    assert [fit.fits for fit in fits] == [True, False] and fits[0].needed > Path(tiny()).stat().st_size
