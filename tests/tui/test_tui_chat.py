import json
import sqlite3

from textual import events

from support.scripted import HANG, PAUSE, Scripted
from tokenglass.configs import paths
from tokenglass.engine import ContextFull, EngineError, InputError
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.events import Done, Loaded, Prompt, Token
from tokenglass.tui.message_lines import MessageLines
from tokenglass.tui.next_request import next_request


def long_conversation(messages):
    conversation = Conversation()
    for number in range(messages):
        conversation.add(Entry(("user", "assistant")[number % 2], f"message {number}", conversation.head))
    return conversation


async def test_a_reply_is_saved_while_it_streams_and_escape_keeps_it(chat):
    async with chat() as user:
        await user.say("Hello", ["One two", PAUSE, " three"])
        await user.sees("One two")
        await user.until(lambda: Store().load().path[-1].content == "One two")
        await user.say("too early")
        assert user.chat.composer.text == "too early"
        await user.press("escape")
        await user.sees("stopped")
        await user.say("/continue", " three")
        assert user.contents == ["Hello", "One two three"]
        assert user.engine.requests[-1].prefix_ids == [user.engine.id("One"), user.engine.id(" two")]
    reply = Store().load().path[-1]
    assert reply.details["seed"] == 7 and reply.details["settings"]["top_k"] == 40 and reply.details["trace"]
    assert [token.text for token in Store().tokens(reply)] == ["One", " two", " three", ""]


async def test_a_second_escape_ends_a_stuck_engine(chat):
    async with chat() as user:
        await user.say("Hello", ["One", HANG])
        await user.press("escape")
        assert user.session.live_reply
        await user.press("escape")
        await user.sees("stopped")


async def test_regenerating_and_editing_make_branches(chat):
    async with chat() as user:
        await user.say("Question", "First")
        user.engine.replies.append("Second")
        await user.press("ctrl+r")
        assert "‹ 2/2 ›" in user.screen
        await user.press("tab", "left")
        assert user.contents == ["Question", "First"]
        await user.press("e")
        await user.say("Better question", "Third")
        assert user.contents == ["Better question", "Third"]
        await user.press("tab", "up", "left")
        assert user.contents == ["Question", "Second"]


async def test_failures_keep_the_conversation_and_a_refused_message_comes_back(chat):
    async with chat() as user:
        await user.say("Hello", ["Half", EngineError("the engine died (SIGABRT): assert failed")])
        assert "SIGABRT" in user.screen and user.contents == ["Hello", "Half"]
        await user.say("Enormous", InputError("the prompt needs 9000 tokens and the context holds 2048"))
        await user.sees("needs 9000 tokens")
        assert user.chat.composer.text == "Enormous" and user.contents == ["Hello", "Half"]
        await user.say("Short", [Prompt(2, 7, "p", [1], 0, dropped=2), "Fine"])
        assert "2 messages outside the context" in user.screen
    assert [entry.content for entry in Store().load().entries.values()] == ["Hello", "Half", "Short", "Fine"]


async def test_a_reply_that_never_began_shows_its_error_and_is_not_sent(chat):
    async with chat() as user:
        await user.say("One", [EngineError("the engine died (SIGABRT): assert failed")])
        assert "SIGABRT" in user.screen and [entry.content for entry in Store().load().path] == ["One"]
        await user.say("Two")
        assert [(each.role, each.content) for each in user.engine.requests[-1].messages] == [("user", "One\nTwo")]


async def test_a_regenerate_that_fails_leaves_the_earlier_reply_in_view_when_reopened(chat):
    async with chat() as user:
        await user.say("Question", "Good")
        await user.say("/regen", [EngineError("the server answered 500")])
    assert [entry.content for entry in Store().load().path] == ["Question", "Good"]


async def test_a_saved_message_that_got_no_reply_can_be_regenerated(chat):
    async with chat(conversation=long_conversation(3)) as user:
        await user.say("/regen", "At last")
        assert user.contents[2:] == ["message 2", "At last"]


async def test_a_message_that_is_too_long_is_told_by_its_error_type(chat, monkeypatch):
    def refuse(self, request):
        raise ContextFull("in any words")

    monkeypatch.setattr(Scripted, "preview", refuse)
    async with chat() as user:
        await user.sees("too long for the context of 2,048")


async def test_outside_text_cannot_drive_the_terminal(chat):
    hostile = "\x1b]0;x\x07 \x9b2J [bold]b[/] &#27;[2J &#x202e; List<T>"
    engine = Scripted()
    engine.loaded.name = "\x1b[2J[red]"
    async with chat((160, 48), engine=engine) as user:
        await user.say(hostile, hostile)
        assert "[bold]b[/]" in user.screen and "List<T>" in user.screen
        for keys in (["f3"], ["ctrl+t"], ["escape", "ctrl+o"], ["ctrl+r"], ["escape", "escape", "tab", "e"]):
            await user.press(*keys)
            assert not set(user.screen) & set("\x1b\x07\x9b\u202e")


async def test_reasoning_folds_and_goes_back_to_the_template_whole(chat):
    async with chat() as user:
        await user.say("Sum?", [Prompt(1, 7, "assistant<think>\n", [1], 0, thinking=True), "carry one</think>Ten"])
        assert "Reasoning · 2 words" in user.screen and "carry" not in user.screen
        await user.say("/fold")
        assert "carry one" in user.screen
        await user.say("More")
        assert user.engine.requests[-1].messages[1].content == "<think>carry one</think>Ten"


async def test_scrolling_up_holds_its_place_and_only_what_is_in_view_is_laid_out(chat, monkeypatch):
    laid_out = set()
    rows = MessageLines.rows
    monkeypatch.setattr(MessageLines, "rows", lambda self, state: laid_out.add(self) or rows(self, state))
    async with chat(conversation=long_conversation(500)) as user:
        assert "message 499" in user.screen and len(laid_out) < 20
        await user.say("Go", ["Start", PAUSE, "".join(f"\n\nline {n * n}" for n in range(30))])
        await user.press("pageup")
        before = list(user.chat.transcript.lines)
        await user.finish()
        assert user.chat.transcript.lines == before
        await user.press("escape")
        assert "line 841" in user.screen


async def test_history_newlines_pastes_and_files(chat, tmp_path):
    (tmp_path / "a note.py").write_bytes(b"\xef\xbb\xbfx = 1\r\n")
    async with chat() as user:
        await user.press("a", "ctrl+j", "b", "enter", "up")
        assert user.chat.composer.text == "a\nb"
        await user.sees("2 tokens · 2,033 left")
        await user.say(f"/file {tmp_path}/a note.py")
        user.app.post_message(events.Paste("row\r" * 5000))
        await user.sees("5,000 lines")
        await user.press("enter")
        assert user.contents[2] == "a note.py:\n```py\nx = 1\n```\n\n" + "row\n" * 5000


async def test_copy_export_clear_and_resume(chat, tmp_path):
    async with chat() as user:
        await user.say("/system Be brief")
        await user.say("About Émile", "Here:\n```sh\nls\n```")
        await user.say("/code")
        assert user.app.clipboard == "ls\n"
        await user.say(f"/export {tmp_path}/out.json")
        assert [each["role"] for each in json.loads((tmp_path / "out.json").read_text())][:2] == ["system", "user"]
        await user.say("/clear")
        assert user.contents == [] and user.engine.resets == 1
        await user.say("/system off")
        await user.say("Other")
        await user.say("/open émile")
        await user.sees("2 messages")
        await user.press("enter")
        await user.until(lambda: user.contents[0] == "About Émile")
        assert user.session.settings.system == "Be brief"
        await user.press("ctrl+o")
        await user.sees("Other")
        await user.press("ctrl+d")
        await user.press("y", "enter")
        await user.until(lambda: [each.title for each in Store().search()] == ["About Émile"])


async def test_the_chat_outlives_a_locked_database_and_catches_up(chat, monkeypatch):
    monkeypatch.setattr(Store, "lock_timeout", 0)
    async with chat() as user:
        await user.say("One")
        other = sqlite3.connect(paths.conversations_file())
        other.execute("BEGIN EXCLUSIVE")
        await user.say("Two")
        await user.sees("not saved")
        assert len(user.session.notes) == 1 and "locked" in user.session.notes[0].text
        other.close()
        await user.say("Three")
        assert "not saved" not in user.screen
    assert [entry.content for entry in Store().load().path][::2] == ["One", "Two", "Three"]


async def test_an_endpoint_shows_chunks_and_no_invented_figures(chat):
    engine = Scripted()
    engine.loaded = Loaded("served", "http://127.0.0.1:1/v1", remote=True)
    engine.pid = None
    chunks = [Token(None, None, text.encode().hex(), text, 50 * n) for n, text in enumerate(["Hi", " there"], 1)]
    async with chat((160, 48), engine=engine) as user:
        await user.say("Hello", [Prompt(1, None), *chunks, PAUSE, Done("stop", 200)])
        await user.sees("2 chunks")
        await user.finish()
        assert "tok/s" not in user.screen and "2 tokens" not in user.screen and "unavailable" in user.screen
        await user.press("ctrl+t")
        assert "Chunk 1" in user.screen


async def test_resuming_brings_the_sampling_back_and_says_what_else_differs(chat):
    async with chat(temperature=0.2, top_k=7, stop=["END"]) as user:
        await user.say("Hi", "Hello")
    async with chat(conversation=Store().load(), top_k=9) as user:
        await user.sees("other settings: top_k 7.")
        assert (user.session.settings.temperature, user.session.settings.stop) == (0.2, ("END",))


async def test_the_next_prompt_is_what_enter_sends_after_a_message_that_got_no_reply(chat):
    async with chat(conversation=long_conversation(3)) as user:
        await user.press(*"Again")
        shown = next_request(user.session, user.pilot.app.screen.composer).messages
        await user.sees("1 token ·")
        await user.say("Again", "At last")
        assert shown == user.engine.requests[-1].messages and shown[-1].content == "message 2\nAgain"
