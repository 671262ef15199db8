"""`tokenglass chat`."""

import gc
import os
import sys
from typing import Annotated

import typer

from tokenglass.cli.options import EVERYTHING, Continue, Resume, conversation_to_resume, with_settings
from tokenglass.cli.output import say
from tokenglass.cli.tool_options import AllowedTools, MaxResult, MaxRounds, McpFiles, ToolTimeout, started, toolbox_for
from tokenglass.configs import InputError, Settings
from tokenglass.engine import connect
from tokenglass.engine.conversations.store import Store


@with_settings(*EVERYTHING, "Interface")
def command(
    settings: Settings,
    last: Continue = False,
    resume: Resume = None,
    starter: Annotated[bool, typer.Option("--starter", help="With no last model, use the tiny starter.")] = False,
    mcp: McpFiles = None,
    allowed_tools: AllowedTools = None,
    max_rounds: MaxRounds = None,
    tool_timeout: ToolTimeout = None,
    max_result: MaxResult = None,
) -> None:
    """Without -m, the last model opens, or else a picker. F1 lists the keys."""
    gc.disable()  # the app turns it on again after the first frame
    if settings.model and not settings.url:
        _check_file(settings.model)
    name = conversation_to_resume(last, resume)
    conversation = Store().load(name) if name else None
    if conversation and settings.system is None and conversation.system is not None:
        settings = settings.changed(system=conversation.system)
    notices: list[str] = []
    toolbox = toolbox_for(mcp, allowed_tools, max_rounds, tool_timeout, max_result, notices.append)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("the chat needs a terminal; `tokenglass run` reads and writes pipes")

    from tokenglass.tui.app import Tokenglass
    from tokenglass.tui.session import Session
    from tokenglass.tui.signals import outlive_terminal

    with started(toolbox, notices.append):
        session = Session(settings, connect, conversation, toolbox)
        for notice in notices:
            session.add_note(notice)
        app = Tokenglass(session, starter)
        outlive_terminal()
        try:
            app.run()
        finally:
            unsaved = session.close()
    for lost in unsaved:
        say(f"Not saved, because {session.store.problem}:\n\n{lost.as_markdown()}")
    if session.conversation.entries and not unsaved:
        say(f"Resume with: tokenglass chat --resume {session.conversation.id}")
    sys.exit(app.return_code or 0)


def _check_file(model: str) -> None:
    """Refuse a bad model file before the screen opens. Downloads and conversions happen behind its progress bar."""
    path = os.path.expanduser(model)
    without_quantisation = path.rpartition(":")[0] or path
    is_missing = os.path.isabs(path) and not os.path.exists(without_quantisation)
    if is_missing or os.path.isfile(path) or path.lower().endswith(".gguf"):
        from tokenglass.engine.models.gguf.header import read_header
        from tokenglass.engine.models.sources.locate import resolve

        read_header(resolve(model))
