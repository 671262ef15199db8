import os

import pytest
from textual import events

from support import seeing
from tokenglass.engine import InputError, Text, read_image
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.events import Batch, Projected, Prompt, PromptImage


async def test_an_image_is_attached_shown_with_its_cost_saved_and_edited(chat, tmp_path):
    path = seeing.noise(tmp_path / "my [b]cat.png")
    image = read_image(path)
    (tmp_path / "my notes.txt").touch()
    prompt = Prompt(
        1, 7, "p", list(range(40)), 0, images=[PromptImage(image.digest, image.name, (60, 40), (64, 64), 5, 20)]
    )
    tile = Batch(1, "prefill", 0, [-1], image=Projected("a", 0, (0, 0), (1, 1), 0, "", 60, 15))
    async with chat((160, 48)) as user:
        user.engine.call = lambda *_, **__: None
        await user.say(f"/image {tmp_path}/my")  # the one image among the files completes it
        await user.sees("⟦image 1: my [b]cat.png, 60×40⟧")
        await user.say(user.chat.composer.text + "What is it?", [prompt, tile, "A cat."])
        assert user.engine.requests[0].messages[0].parts == (image, Text("What is it?"))
        assert all(text in user.screen for text in ("▀▀▀▀", "seen at 64×64", "5 tiles · 20 tokens", "(image 75 ms)"))
        assert all(text in " ".join(user.screen.split()) for text in ("images 20 (48%)", "encoding 60 ms"))
        path.unlink()
        assert Store().load().path[0].images[0].data == image.data
        await user.say("/edit")
        await user.press("!", "enter")
        assert user.engine.requests[1].messages[0].parts == (image, Text("What is it?!"))


async def test_a_pasted_path_becomes_an_image_and_a_refusal_keeps_the_message(chat, tmp_path):
    path = seeing.noise(tmp_path / "a b.png")
    broken = tmp_path / "broken.png"
    broken.write_text("text")
    async with chat() as user:
        user.engine.call = lambda *_, **__: None
        composer = user.chat.composer
        composer.put("See ")
        composer.post_message(events.Paste(f'"{path}"' if os.name == "nt" else str(path).replace(" ", "\\ ")))
        await user.until(lambda: composer.text == "See ⟦image 1: a b.png, 60×40⟧ ")
        typed = composer.text + "now"
        await user.say(typed, InputError("it has no projector"))
        assert "no projector" in user.screen and composer.text == typed
        await user.say(f"/image {broken}")
        await user.sees("is not an image")
        assert composer.text == f"/image {broken}"


async def test_a_label_that_was_cut_is_not_sent_as_text(chat, tmp_path):
    async with chat() as user:
        user.engine.call = lambda *_, **__: None
        await user.say(f"/image {seeing.noise(tmp_path / 'a.png')}")
        await user.sees("⟦image 1")
        await user.press("backspace", "backspace", "?", "enter")
        assert "is no longer" in user.screen and user.chat.composer.text.endswith("?") and not user.engine.requests
        await user.say("What is ⟦x⟧?", "A meaning.")
        assert user.contents == ["What is ⟦x⟧?", "A meaning."]


async def test_a_text_that_cannot_be_a_path_is_sent_as_a_message(chat):
    async with chat() as user:
        await user.say("~\0.png", "That is no file.")
        assert user.contents == ["~\0.png", "That is no file."]


@pytest.mark.parametrize("command", ["/file", "/image", "/export", "/tools", "/model"])
async def test_a_path_with_a_nul_in_it_is_refused(chat, command):
    async with chat() as user:
        user.chat.composer.put(f"{command} ~\0.png")
        await user.press("enter")
        await user.sees("cannot hold a NUL")
