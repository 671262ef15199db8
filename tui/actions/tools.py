"""Running the model's calls to the tools of --mcp, with the user's yes."""

import asyncio

from tokenglass.engine import Interrupted
from tokenglass.engine.request import Cancellation
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.tools.toolbox import Outcome, Toolbox
from tokenglass.tui.session import RunningCall, Session

_YES = ("y", "yes")
_ALWAYS = ("a", "always")
_NO = ("n", "no")


def is_reason(answer: str) -> bool:
    return answer.strip().lower() not in (*_YES, *_ALWAYS, *_NO)


async def decide(session: Session, toolbox: Toolbox, call: ToolCall, answer: str) -> None:
    """Act on the user's answer to a call. Anything but a yes refuses it, and other words than a no go to the model."""
    word = answer.strip().lower()
    if word in _ALWAYS:
        toolbox.allowed.add(call.name)
    if word in (*_YES, *_ALWAYS):
        if not await _run(session, toolbox, call):
            return
    else:
        reason = f" They say: {answer}" if is_reason(answer) else ""
        _add_result(session, Outcome(call, f"The user did not allow this call.{reason}", failed=True))
    await go_on(session)


async def go_on(session: Session) -> None:
    """Run the open calls that need no yes and have the model reply to their results, until the user is needed."""
    toolbox = session.toolbox
    conversation = session.conversation
    while toolbox and session.conversation is conversation and not session.live_reply:
        calls = conversation.open_calls(conversation.head)
        if calls and _may_run_unasked(session, toolbox, calls[0]):
            went_on = await _run(session, toolbox, calls[0])
        elif not calls and conversation.path[-1].role == "tool":
            went_on = await session.reply(conversation.head)
        else:
            return
        if not went_on:
            return


def _may_run_unasked(session: Session, toolbox: Toolbox, call: ToolCall) -> bool:
    """Only a call that the model has just made may, and never one that a stored or continued reply brings."""
    path = session.conversation.path
    last_question = max(index for index, entry in enumerate(path) if entry.role == "user" or index == 0)
    replies = [entry for entry in path[last_question:] if entry.role == "assistant"]
    if replies[-1] is not session.whole_reply or not toolbox.answers_unasked(call, session.settings):
        return False
    if len(replies) > toolbox.limits.rounds:
        rounds = toolbox.limits.rounds
        session.add_note(f"That was {rounds} rounds of calls, the limit of --max-rounds. Further ones wait for you.")
        return False
    return True


async def _run(session: Session, toolbox: Toolbox, call: ToolCall) -> bool:
    """Run a call, and add its result. False if the user stopped it, which leaves it open."""
    cancellation = Cancellation()
    session.running_call = RunningCall(call, cancellation)
    session.on_change()
    try:
        outcome = await asyncio.to_thread(toolbox.run, call, cancellation)
    except Interrupted:
        session.add_note(f"Stopped waiting for {call.name}. Its server may still have carried it out.")
        return False
    finally:
        cancellation.cancel()  # if the chat is closing, it must not wait for the thread
        session.running_call = None
    _add_result(session, outcome)
    if outcome.cut:
        session.add_note(f"{outcome.cut:,} characters of that result are cut; --max-result raises the limit.")
    return True


def _add_result(session: Session, outcome: Outcome) -> None:
    session.add_message(session.conversation.head, outcome.message, {"tool": outcome.figures()})
