"""Looking inside the model: its tokens, its prompt, `why`, the doctor and the log.

Each page is imported when it is first asked for, to keep start-up short.
"""

from dataclasses import replace

from tokenglass.configs import InputError
from tokenglass.engine.conversations import reply_start
from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.actions.messages import write_new_version
from tokenglass.tui.next_request import next_request
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.session import Session

_DETAILS_KEPT_BY_A_BRANCH = ("model", "label", "fingerprint", "opener", "settings")


async def inspect_tokens(chat: ChatScreen, _: str) -> None:
    """Open the inspector on a reply. If the user picks an alternative token there, branch the reply from it."""
    from tokenglass.tui.screens.inspector import InspectorPage

    session = chat.session
    entry = chat.target_message("assistant")
    tokens = await session.tokens_of(entry)
    if not tokens:
        raise InputError("no tokens were recorded for this reply")

    branch_point = await chat.app.push_screen_wait(InspectorPage(session, entry, tokens))
    if not branch_point:
        return
    index, alternative = branch_point
    loaded = session.runner.loaded
    if loaded and alternative.text in loaded.enders:
        session.require_idle()
        start = reply_start.start_at_token(entry, tokens, index, alternative._replace(text=""), loaded)
        _add_ended_branch(session, entry, start)
    else:
        start = reply_start.start_at_token(entry, tokens, index, alternative, loaded)
        await write_new_version(chat, entry.parent, start)


def adjust_sampling(chat: ChatScreen, _: str) -> None:
    has_reply = any(entry.role == "assistant" for entry in chat.session.conversation.path)
    chat.sampling.open(chat.target_message("assistant") if has_reply else None)


def show_stats(chat: ChatScreen, _: str) -> None:
    from tokenglass.tui.screens.stats import StatsPage

    chat.target_message()  # refuses an empty conversation
    chat.app.push_screen(StatsPage(chat.session))


def _add_ended_branch(session: Session, original: Entry, start: reply_start.Start) -> None:
    """Add a version of a reply that stops at an end token which the user picked. The model has nothing to write."""
    details = {key: original.details.get(key) for key in _DETAILS_KEPT_BY_A_BRANCH}
    details["finish_reason"] = "stop"
    details["starts"] = start.starts
    session.conversation.add(Entry("assistant", start.shown, original.parent, details=details, tokens=start.tokens))
    session.save()


async def show_prompt(chat: ChatScreen, _: str) -> None:
    """Show the exact prompt for the selected reply, or else for the next one."""
    from tokenglass.tui.screens.prompt import PromptPage

    session = chat.session
    session.require_idle()
    if session.settings.url:
        raise InputError("the prompt is unavailable: an endpoint renders it itself")
    request = next_request(session, chat.composer)
    heading = "The next prompt"
    if chat.transcript.selected:
        reply = chat.target_message("assistant")
        request = replace(request, messages=session.conversation.messages(reply.parent))
        heading = "The prompt for this reply, with the present settings"
    preview = await session.runner.ask(lambda engine: engine.preview(request))
    if not preview:
        raise InputError("the model is not loaded")
    chat.app.push_screen(PromptPage(session, heading, preview))


def explain(chat: ChatScreen, argument: str) -> None:
    from tokenglass.tui.screens.why import WhyPage

    chat.session.require_idle()
    failed_load = None if chat.session.runner.loaded else chat.session.failed_load
    reply = failed_load or chat.target_message("assistant")
    chat.app.push_screen(WhyPage(chat.session, reply, original=_original_source(argument)))


def explain_speed(chat: ChatScreen, _: str) -> None:
    from tokenglass.tui.screens.slow import SlowPage

    chat.session.require_idle()
    chat.app.push_screen(SlowPage(chat.session, chat.target_message("assistant")))


def _original_source(argument: str) -> str | None:
    """The repository or folder after --original, if that flag is there."""
    _, flag, after_flag = argument.partition("--original")
    if not flag:
        return None
    source = after_flag.strip(" ='\"")
    if not source:
        raise InputError("--original takes a repository or a folder")
    return source


def run_doctor(chat: ChatScreen, argument: str) -> None:
    from tokenglass.tui.doctor_options import parse_doctor_options
    from tokenglass.tui.screens.doctor import DoctorPage

    chat.session.require_idle()
    options = parse_doctor_options(argument, chat.session.settings)
    chat.app.push_screen(DoctorPage(chat.session, options))


def show_log(chat: ChatScreen, _: str) -> None:
    from tokenglass.tui.screens.log import LogPage

    chat.app.push_screen(LogPage(chat.session))
