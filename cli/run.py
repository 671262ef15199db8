"""`tokenglass run`."""

import json
import sys
from typing import Annotated

import typer

from tokenglass.cli import prompting
from tokenglass.cli.options import EVERYTHING, Flags, Json, with_settings
from tokenglass.cli.output import Status, first_interrupt, print_json, say
from tokenglass.cli.saving import Saving
from tokenglass.configs import EngineError, InputError, visible
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Request, connect
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.conversations.turn import results
from tokenglass.engine.events import Done, Event, Log, Notice, Token

_ENDINGS = {
    "context": "the reply ended because the context is full",
    "loop": "the reply was stopped because it was looping; --no-stop-loops lets it run",
}


@with_settings(*EVERYTHING)
def command(
    flags: Flags,
    prompt: prompting.Prompt = None,
    files: prompting.Files = None,
    messages: prompting.Messages = None,
    images: prompting.Images = None,
    save: Annotated[bool, typer.Option("--save", help="Save this as a new conversation.")] = False,
    last: Annotated[bool, typer.Option("--continue", help="Continue the latest conversation.")] = False,
    resume: Annotated[str | None, typer.Option(metavar="ID", help="Continue this conversation.")] = None,
    result: Annotated[list[str] | None, typer.Option(help="The result of the next open tool call. Repeatable.")] = None,
    as_json: Json = False,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Print llama.cpp's log and the figures.")] = False,
) -> None:
    """The reply streams to stdout. Findings go to stderr and do not change the exit status."""
    saved, settings = save or last or resume is not None, flags.load()
    flags.uses(*EVERYTHING, but=() if saved else ["resume_limit_mb"], url=settings.url)
    notices, failures = list[str](), list[Exception]()
    history, settings = prompting.read(settings, prompt, files, messages, notices.append, bool(result), images)

    name = resume or "last" if last or resume is not None else None
    if result and (prompt or files or images or (messages and name)):
        raise InputError("--result answers the calls that end --continue, --resume or --messages, with no prompt")
    if result:
        history += results(Store().load(name) if name else Conversation.of(history), result)
    saving = Saving(name, history, settings) if save or name else None
    recording = saving.recording if saving else Recording(request=Request(history, settings))
    settings, stop = recording.request.settings, recording.request.cancellation.cancel
    with connect(settings) as backend, Status() as status, first_interrupt(stop, backend.kill) as signals:
        for notice in map(Notice, notices):
            recording.add(notice)
            status(notice)

        def listen(event: Event) -> None:
            if isinstance(event, Token | Done) and not as_json:
                status.clear()
                try:
                    print(visible(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
                except OSError as error:  # the reply still gets its end, in the trace and in the conversation
                    failures.append(error)
                    stop()
            elif isinstance(event, Log) and verbose:
                status.clear()
                say(event.text)
            else:
                status(event)
            if saving:
                saving.listen(event)

        try:
            record(backend, recording, listen)
        except EngineError as error:
            failures.append(error)
        finally:  # also after a second Ctrl+C
            conversation = saving.finish() if saving and recording.prompt else None
    if failures and isinstance(failures[0], OSError):
        if conversation:
            say(f"note: the output was closed; the reply so far is saved in {conversation}")
    elif recording.prompt or not failures:
        _finish(recording, as_json, verbose, conversation)
    if signals or failures:
        raise typer.Exit(128 + signals[0]) if signals else failures[0]


def _finish(recording: Recording, as_json: bool, verbose: bool, conversation: str | None) -> None:
    if not as_json and not recording.text.endswith("\n") and (recording.text or not recording.calls):
        print(flush=True)
    if as_json:
        return print_json({**recording.report(), "conversation": conversation})
    for call in recording.calls:
        if call.text:
            say(f"tool call: {call.name}({call.arguments})")
        else:  # a server's call is no part of the text
            print(visible(json.dumps(call.as_openai(), ensure_ascii=False)))
    if conversation:
        say(f"saved in conversation {conversation}")
    if recording.finish_reason in _ENDINGS:
        ending = _ENDINGS[recording.finish_reason]
        has_fixed_size = recording.remote or recording.request.settings.context
        if recording.finish_reason == "context" and has_fixed_size:
            ending += "; raise -c"
        say(f"note: {ending}")
    for sentence in recording.unchecked:
        say(f"note: {sentence}")
    for finding in recording.findings:
        say(f"{finding.kind} at {finding.start}-{finding.end}: {finding.message} {finding.cause} {finding.advice}")
    if verbose:
        from tokenglass.diagnostics.traces.report import summary

        say(summary(recording))
