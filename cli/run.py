"""`tokenglass run`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tokenglass.cli import exit_status
from tokenglass.cli.answer import Answer, Answerer
from tokenglass.cli.last_model import remember_model, with_last_model
from tokenglass.cli.options import EVERYTHING, Continue, Flags, Json, Resume, conversation_to_resume, with_settings
from tokenglass.cli.output import print_json, say
from tokenglass.cli.prompt import Files, Images, Messages, PromptArguments, read_conversation
from tokenglass.cli.saved_reply import continuing
from tokenglass.cli.tool_options import AllowedTools, MaxResult, MaxRounds, McpFiles, ToolTimeout, started, toolbox_for
from tokenglass.configs import InputError, Settings, visible
from tokenglass.engine import connect
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.conversations.turn import tool_results
from tokenglass.engine.tools.toolbox import Toolbox

BatchFile = Annotated[
    Path | None,
    typer.Option("--batch", metavar="FILE", help="Answer each line of a JSON Lines file in one load; - is stdin."),
]


@with_settings(*EVERYTHING)
def command(
    flags: Flags,
    prompt: PromptArguments = None,
    files: Files = None,
    images: Images = None,
    as_json: Json = False,
    batch_file: BatchFile = None,
    messages: Messages = None,
    save: Annotated[bool, typer.Option("--save", help="Save this as a new conversation.")] = False,
    last: Continue = False,
    resume: Resume = None,
    result: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="The result of the next open tool call. Repeatable.")
    ] = None,
    mcp: McpFiles = None,
    allowed_tools: AllowedTools = None,
    max_rounds: MaxRounds = None,
    tool_timeout: ToolTimeout = None,
    max_result: MaxResult = None,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Print llama.cpp's log and the figures.")] = False,
) -> None:
    """Without -m, the last model answers. Findings go to stderr and do not change the exit status."""
    settings = flags.load()
    conversation_name = conversation_to_resume(last, resume)
    saves = save or conversation_name is not None
    flags.note_unused(*EVERYTHING, but=() if saves else ["resume_limit_mb"], server=bool(settings.url))
    toolbox = toolbox_for(mcp, allowed_tools, max_rounds, tool_timeout, max_result, _note)
    if batch_file:
        if prompt or files or images or messages or saves or result:
            raise InputError("--batch takes every prompt from its file, and saves no conversation")
        _run_batch(batch_file, with_last_model(settings), toolbox, as_json=as_json, verbose=verbose)
        return

    notices: list[str] = []
    prompted = read_conversation(settings, prompt, files, messages, images, notices.append, bool(result))
    conversation = Store().load(conversation_name) if conversation_name else None
    if result:
        if prompt or files or images or (messages and conversation):
            raise InputError("--result answers the calls that end --continue, --resume or --messages, with no prompt")
        prompted.messages.extend(tool_results(conversation or Conversation.of(prompted.messages), result))
    if saves:
        conversation = conversation or Conversation()
        prompted = continuing(conversation, prompted)
    prompted = prompted._replace(settings=with_last_model(prompted.settings))

    # A pipe is to get only the answer, and until a reply ends, nobody knows whether it is that or a call.
    streams = not as_json and (not toolbox or sys.stdout.isatty())
    with _answerer(prompted.settings, toolbox, streams=streams, verbose=verbose) as answerer:
        answer = answerer.answer(prompted, notices, conversation)
        if answer.recording.prompt:
            remember_model(prompted.settings)
        if answer.recording.prompt or answer.rounds or not answer.error:
            _print_answer(answer, answerer, as_json=as_json, was_streamed=streams)
    if answer.error:
        raise answer.error


def _note(text: str) -> None:
    say(f"note: {text}")


def _run_batch(path: Path, settings: Settings, toolbox: Toolbox | None, *, as_json: bool, verbose: bool) -> None:
    from tokenglass.cli.batch import Batch

    with _answerer(settings, toolbox, streams=False, verbose=verbose) as answerer:
        batch = Batch(path, settings, answerer, as_json=as_json)
        batch.run()
    if batch.answered:
        remember_model(settings)
    raise typer.Exit(batch.exit_status)


@contextmanager
def _answerer(settings: Settings, toolbox: Toolbox | None, *, streams: bool, verbose: bool) -> Iterator[Answerer]:
    """An answerer that a signal or a closed pipe stops. Once the block has printed what there is, that is raised."""
    with started(toolbox, _note), connect(settings) as backend:
        answerer = Answerer(backend, toolbox, streams=streams, verbose=verbose)
        with answerer.status:
            yield answerer
    if answerer.signals:
        raise typer.Exit(exit_status.after_signal(answerer.signals[0]))
    if answerer.output_error:
        raise answerer.output_error


def _print_answer(answer: Answer, answerer: Answerer, *, as_json: bool, was_streamed: bool) -> None:
    """Print the JSON report, or else what follows the reply: its tool calls, notes and findings."""
    recording = answer.recording
    answerer.status.clear()
    if answerer.output_error:
        if answer.conversation_id:
            _note(f"the output was closed; the reply so far is saved in {answer.conversation_id}")
        return
    if as_json:
        print_json(answer.report())
        return
    if not was_streamed:
        answerer.print_text(recording.text)
    has_only_calls = recording.calls and not recording.text
    if not recording.text.endswith("\n") and not has_only_calls:
        answerer.print_text("\n")
    for call in recording.calls:
        if call.text:
            say(f"tool call: {call.name}({call.arguments})")
        else:  # a server's call is no part of the text
            print(visible(json.dumps(call.as_openai(), ensure_ascii=False)))
    if answer.conversation_id:
        say(f"saved in conversation {answer.conversation_id}")
    answerer.say_findings(recording)
