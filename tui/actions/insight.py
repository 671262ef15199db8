"""Looking inside the model. The screens are imported when they are first asked for."""

import shlex
from dataclasses import replace

from tokenglass.configs import InputError, Settings
from tokenglass.configs.flags import side
from tokenglass.engine.conversations import resuming
from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.actions.messages import redo
from tokenglass.tui.room import next_request
from tokenglass.tui.screens.chat import Chat


async def tokens(chat: Chat, _: str) -> None:
    from tokenglass.tui.screens.inspector import Inspector

    session, entry = chat.session, chat.message("assistant")
    if entry is session.live and session.recording:
        found = list(session.recording.tokens)
    else:
        found = await session.archive.call(lambda store: store.tokens(entry))
    if not found:
        raise InputError("no tokens were recorded for this reply")
    if not (picked := await chat.app.push_screen_wait(Inspector(session, entry, found))):
        return
    index, choice = picked
    loaded = session.runner.loaded
    if loaded and choice.text in loaded.enders:
        session.require_idle()
        start = resuming.branching(entry, found, index, choice._replace(text=""), loaded)
        kept = {key: entry.details.get(key) for key in ("model", "label", "fingerprint", "opener", "settings")}
        details = {**kept, "finish_reason": "stop", "starts": start.starts}
        session.conversation.add(Entry("assistant", start.shown, entry.parent, details=details, tokens=start.tokens))
        session.save()
    else:
        await redo(chat, entry.parent, resuming.branching(entry, found, index, choice, loaded))


async def prompt(chat: Chat, _: str) -> None:
    """For the selected reply, or else for the next one."""
    from tokenglass.tui.screens.prompt import PromptView

    session = chat.session
    session.require_idle()
    if session.settings.url:
        raise InputError("the prompt is unavailable: an endpoint renders it itself")
    request, title = next_request(session, chat.composer), "The next prompt"
    if chat.transcript.selected:
        request = replace(request, messages=session.conversation.messages(chat.message("assistant").parent))
        title = "The prompt for this reply, with the present settings"
    if not (preview := await session.runner.ask(lambda engine: engine.preview(request))):
        raise InputError("the model is not loaded")
    chat.app.push_screen(PromptView(session, title, preview))


def _original(text: str) -> tuple[str, str | None]:
    """What comes before --original, and after it."""
    before, flag, source = text.partition("--original")
    if flag and not (source := source.strip(" ='\"")):
        raise InputError("--original takes a repository or a folder")
    return before, source or None


def why(chat: Chat, text: str) -> None:
    from tokenglass.tui.screens.why import Why

    chat.session.require_idle()
    chat.app.push_screen(Why(chat.session, chat.message("assistant"), _original(text)[1]))


def doctor(chat: Chat, words: str) -> None:
    from tokenglass.tui.screens.doctor import Doctor

    chat.session.require_idle()
    chat.app.push_screen(Doctor(chat.session, *_examination(words, chat.session.settings)))


def _examination(text: str, settings: Settings) -> tuple[list[str], bool, str | None, Settings, dict[str, str]]:
    """The flags of `tokenglass doctor`. A bare word is `quick`, or a check."""
    try:
        words = [part for word in shlex.split(text) for part in word.split("=", word.startswith("--"))]
    except ValueError:
        raise InputError("a quotation mark is not closed") from None
    only, own, rest = list[str](), dict[str, str](), list[str]()
    quick, words = bool({"quick", "--quick"} & {*words}), [word for word in words if word not in ("quick", "--quick")]
    while words:
        if (word := words.pop(0)) in ("--json", "--launch"):
            raise InputError(f"{word} is for `tokenglass doctor` on the command line")
        if word in ("--only", "--original", "--tokenizer", "--reference", "--report"):
            if not words:
                raise InputError(f"{word} needs a value")
            if word == "--only":
                only += words.pop(0).split(",")
            else:
                own[word[2:]] = words.pop(0)
        elif word.startswith("-") or rest:
            rest.append(word)
        else:
            only += word.split(",")
    return only, quick, own.pop("original", None), settings.changed(side(shlex.join(rest))), own


def log(chat: Chat, _: str) -> None:
    from tokenglass.tui.screens.log import NativeLog

    chat.app.push_screen(NativeLog(chat.session))
